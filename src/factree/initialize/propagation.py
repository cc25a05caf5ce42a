"""Follows guesses from factor to factor, where one's result is what the next one needs."""

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import Indices
from factree.runtime.kernel import kernel
from factree.runtime.native import call_rows

# The columns of a rule. From _NEEDS on, one for each of a factor's variables says if it is read.
_CODE, _TABLE, _ARGUMENT, _NEEDS = range(4)


@kernel
def sweep(
    rules: NDArray[np.int64], members: Indices, order: Indices, known: NDArray[np.uint8]
) -> None:
    """Apply each rule that can be applied to each factor, in the given order.

    `rules` has a row for each rule, and `members` a row of variables for each factor.
    """
    arity = len(members) // len(order)
    for position in range(len(order)):
        row = order[position]
        for rule in range(0, len(rules), _NEEDS + arity):
            target = members[row * arity + rules[rule + _ARGUMENT]]
            is_usable = known[target] == 0
            for argument in range(arity):
                if rules[rule + _NEEDS + argument] and known[members[row * arity + argument]] == 0:
                    is_usable = False
            if is_usable:
                call_rows(rules[rule + _CODE], rules[rule + _TABLE], row, row + 1)
                known[target] = 1
