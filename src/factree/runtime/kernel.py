"""The decorators for compiled functions.

Compiled code neither allocates nor counts references: callers pass in all storage. Numba is
imported only when the cache lacks some code.
"""

import functools
import hashlib
import logging
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from factree.runtime import ahead, cache, fingerprint, machine_code, signature
from factree.runtime.callees import Subroutine

F = TypeVar("F", bound=Callable[..., Any])


@functools.cache
def _explain_the_wait() -> None:
    kept = (
        "They are kept for later runs." if cache.is_writable() else "No cache folder is writable."
    )
    logging.getLogger("factree").warning(
        "factree is compiling its kernels for this machine, which takes some seconds. %s", kept
    )


class Kernel(Subroutine):
    """Machine code for each signature that it has been called with.

    The entry of each checks the arguments, and hands those that do not fit to the previous entry.
    Before the first comes `_add_entry`.
    """

    def __init__(self, function: Callable[..., Any], is_c_function: bool = False) -> None:
        super().__init__(function, is_inline=False)
        self.name = f"{function.__module__}.{function.__name__}"
        self._is_c_function = is_c_function
        self._entry: Callable[..., Any] = self._add_entry

    # A call goes straight to the entry, with no Python in between.
    __call__: Callable[..., Any] = property(operator.attrgetter("_entry"))  # type: ignore[assignment]

    def _add_entry(self, *args: Any) -> Any:
        address = self.address(signature.Group(tuple, tuple(map(signature.kind_of, args))))
        self._entry = entry = machine_code.builtin(address, args, otherwise=self._entry)
        return entry(*args)

    def annotated_arguments(self) -> signature.Group | None:
        """None if the annotations leave a type open."""
        try:
            return signature.Group(tuple, signature.annotated_members(self.py_func))
        except (TypeError, NameError):
            return None

    def load(self) -> int:
        """The address of the code for the annotated types, or 0 if they leave one open."""
        arguments = self.annotated_arguments()
        return 0 if arguments is None else self.address(arguments)

    def symbol(self, arguments: signature.Group) -> str:
        identity = f"{fingerprint.of_kernel(self)} {self._is_c_function} {arguments}"
        return f"{self.name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"

    def address(self, arguments: signature.Group) -> int:
        symbol = self.symbol(arguments)

        def emit() -> list[bytes]:
            _explain_the_wait()
            if ahead.wait_for(self.name) and (objects := cache.load(symbol)):
                return objects
            from factree.runtime.compiler.backend import object_code

            return object_code(self.py_func, arguments, symbol, self._is_c_function)

        return machine_code.address_of(symbol, emit)


def kernel(function: F) -> F:
    """Compile a function that Python calls. It is cached, and runs without the GIL.

    Arrays arrive as spans, integers as int64 or uint64, and reals as float64.
    """
    return cast(F, Kernel(function))


def addressable(function: Callable[[int, int, int], None]) -> Callable[[], int]:
    """Compile a function of three integers with C's convention. Call the result for its address."""
    return functools.cache(Kernel(function, is_c_function=True).load)


def subroutine(function: F) -> F:
    """Compile a function that only kernels call. Its integer arguments become int64."""
    return cast(F, Subroutine(function, is_inline=False))


def inline(function: F) -> F:
    """A subroutine that is compiled into each caller, so that constant arguments fold."""
    return cast(F, Subroutine(function, is_inline=True))
