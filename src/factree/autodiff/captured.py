"""What a function can read besides its arguments, and whether any of it has changed.

A trace holds such values as constants. Tracing takes a hundred times as long as making a factor, so
it is repeated only if this says that it must be. What cannot be watched counts as changed.
"""

import collections
import dis
import enum
import functools
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

# Their functions depend only on their arguments.
_PURE_PACKAGES = {"builtins", "factree", "functools", "itertools", "math", "numpy", "typing"}
_PURE_PACKAGES |= {"_functools", "_operator", "abc", "operator"}
# They reach values by names that the code does not show.
_REFLECTION = {"__dict__", "__import__", "attrgetter", "eval", "exec", "getattr", "globals"}
_REFLECTION |= {"hasattr", "methodcaller", "open", "vars"}
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_NOT_OPERATORS = _CONSTRUCTORS | {
    "__repr__",
    "__str__",
    "__setattr__",
    "__delattr__",
    "__replace__",
}

_IMMUTABLE = NoneType, numbers.Number, np.bool_, np.dtype, str, bytes, range, slice, enum.Enum
_CONTAINERS = list, tuple, dict, set, frozenset
_FIELDS = MemberDescriptorType, type(vars(collections.namedtuple("Row", "field"))["field"])
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}

# Past these, comparing would take longer than tracing again.
_MOST_VALUES = 5000
_MOST_BYTES = 1_000_000

_ABSENT = object()


class _UnwatchableError(Exception):
    pass


def _is_pure(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _PURE_PACKAGES


def _is_pure_class(kind: type) -> bool:
    if kind.__module__ == "builtins":  # as is said of those that `exec` defines
        return vars(kind).get("__module__") != "builtins"
    return _is_pure(kind.__module__)


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that some code reads, with the functions nested in it."""
    global_names = set[str]()
    attributes = set[str]()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME" and not _is_pure(instruction.argval):
            global_names.add("__import__")
        elif instruction.opname == "MATCH_CLASS":
            global_names.add("getattr")
        elif instruction.opcode in dis.hasname and not instruction.opname.startswith("STORE"):
            attributes.add(instruction.argval)
        elif isinstance(instruction.argval, CodeType):
            inner_globals, inner_attributes = _names_in(instruction.argval)
            global_names |= inner_globals
            attributes |= inner_attributes
    return frozenset(global_names), frozenset(attributes)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _ABSENT


class Captured:
    """The globals, closures, attributes and contents that some functions and classes can reach."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._bindings: list[tuple[Callable[[], object], object]] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._arrays: list[tuple[Any, tuple[int, ...], bytes]] = []
        self._waiting = list(roots)
        self._attributes: set[str] = set()  # that any of the code reads
        self._owners: list[tuple[object, set[str]]] = []  # each with the attributes watched so far
        self._bytes = 0
        try:
            self._explore()
        except _UnwatchableError:
            self._bindings = [(object, None)]  # which gives a new object each time
        self.is_empty = not (self._bindings or self._containers or self._arrays)

    def is_unchanged(self) -> bool:
        for read, value in self._bindings:
            if read() is not value:
                return False
        for array, shape, content in self._arrays:
            if array.tobytes() != content or array.shape != shape:
                return False
        for container, items in self._containers:
            now = _items(container)
            if len(now) != len(items) or not all(map(operator.is_, now, items)):
                return False
        return True

    def _explore(self) -> None:
        seen: dict[int, object] = {}
        count = 0
        while self._waiting:
            found = self._waiting
            self._waiting = []
            if (count := count + len(found)) > _MOST_VALUES:
                raise _UnwatchableError
            for value in found:
                if id(value) not in seen and value is not _ABSENT:
                    seen[id(value)] = value
                    self._visit(value)
            for owner, watched in self._owners:
                for name in self._attributes - watched:
                    self._watch_attribute(owner, name)
                watched |= self._attributes

    def _bind(self, read: Callable[..., object], *arguments: object) -> None:
        value = read(*arguments)
        if not (isinstance(value, ModuleType) and _is_pure(value.__name__)):
            self._bindings.append((functools.partial(read, *arguments), value))
            self._waiting.append(value)

    def _visit(self, value: Any) -> None:
        kind: Any = type(value)
        is_wrapper = _is_pure_class(kind) and "__wrapped__" in _namespace(value)
        if is_wrapper or kind in (FunctionType, functools.partial):
            self._visit_owner(value)  # functions can hold attributes too
        if kind is FunctionType:
            self._visit_function(value)
        elif kind in _PARTS:
            self._waiting += (getattr(value, part) for part in _PARTS[kind])
        elif kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType):
            self._waiting.append(value.__self__)
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._bytes += value.nbytes
            if self._bytes > _MOST_BYTES:
                raise _UnwatchableError
            self._arrays.append((value, value.shape, value.tobytes()))
        elif isinstance(value, type):
            self._visit_class(value)
            if not _is_pure_class(value):
                self._waiting += value.__bases__
                self._waiting += (vars(value).get(name) for name in _CONSTRUCTORS)
        elif isinstance(value, ModuleType):
            if not _is_pure(value.__name__):
                self._visit_owner(value)
        elif isinstance(value, _CONTAINERS):
            self._visit_container(value)
        elif is_wrapper:
            self._waiting.append(value.__wrapped__)
        elif kind.__new__ is object.__new__ or kind is SimpleNamespace:
            self._visit_instance(value)
        elif not (isinstance(value, _IMMUTABLE) or _is_compiled_and_pure(value)):
            raise _UnwatchableError

    def _visit_function(self, function: FunctionType) -> None:
        if _is_pure(function.__globals__.get("__name__")):
            self._waiting += filter(callable, map(_cell_contents, function.__closure__ or ()))
            return
        global_names, attributes = _names_in(function.__code__)
        if _REFLECTION & (global_names | attributes):
            raise _UnwatchableError
        self._attributes |= attributes
        # IPython's autoreload replaces these in a function that stays the same object.
        self._bindings.append((functools.partial(getattr, function, "__code__"), function.__code__))
        for name in ("__defaults__", "__kwdefaults__"):
            self._bind(getattr, function, name)
        for cell in function.__closure__ or ():
            self._bind(_cell_contents, cell)
        for name in global_names:
            self._bind(function.__globals__.get, name, _ABSENT)

    def _visit_container(self, container: Any) -> None:
        if len(container) > _MOST_VALUES:
            raise _UnwatchableError
        self._waiting += (items := _items(container))
        if not isinstance(container, tuple | frozenset):
            self._containers.append((container, items))
        if type(container) not in _CONTAINERS:
            self._visit_owner(container)

    def _visit_class(self, kind: type) -> None:
        if _is_pure_class(kind) or any(kind is owner for owner, _ in self._owners):
            return
        self._owners.append((kind, set()))
        for base in kind.__bases__:
            self._visit_class(base)
        for name, member in vars(kind).items():
            if name.startswith("__") and type(member) is FunctionType:
                self._waiting += [member] * (name not in _NOT_OPERATORS)
        if any(map(_is_pure_class, kind.__mro__[:-1])):  # whose methods call its own unseen
            self._attributes.update(name for name in vars(kind) if not name.startswith("__"))

    def _visit_instance(self, instance: object) -> None:
        self._visit_owner(instance)
        for kind in filter(_is_pure_class, type(instance).__mro__[:-1]):
            # A library's methods read its attributes unseen.
            self._attributes.update(vars(kind).get("__slots__", ()))
            self._attributes.update(n for n in _namespace(instance) if not n.startswith("__"))

    def _visit_owner(self, owner: object) -> None:
        self._owners.append((owner, set()))
        self._visit_class(type(owner))

    def _watch_attribute(self, owner: object, name: str) -> None:
        namespace = _namespace(owner)
        inherited = getattr(owner if isinstance(owner, type) else type(owner), name, _ABSENT)
        if isinstance(inherited, MemberDescriptorType) and not isinstance(owner, type):
            self._bind(getattr, owner, name, _ABSENT)
        elif not isinstance(inherited, _FIELDS) and (name in namespace or inherited is not _ABSENT):
            self._bind(namespace.get, name, _ABSENT)


def _namespace(owner: object) -> Mapping[str, object]:
    return getattr(owner, "__dict__", {})


def _is_compiled_and_pure(value: object) -> bool:
    name = getattr(value, "__name__", "")
    is_function = type(value) is BuiltinFunctionType or isinstance(value, type(np.sum))
    return (is_function and _is_pure(value.__module__)) or vars(np).get(name) is value
