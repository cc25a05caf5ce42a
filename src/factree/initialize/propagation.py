"""Follows guesses from factor to factor, where one's result is what the next one needs."""

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import Indices
from factree.runtime.kernel import kernel
from factree.runtime.native import call_rows
from factree.runtime.spans import spans


@kernel
def sweep(
    rules: NDArray[np.int64], members: Indices, order: Indices, known: NDArray[np.uint8]
) -> None:
    """Apply each rule that can be applied to each factor, in the given order.

    A rule is a row: its code, its table, the place of its variable, then for each place whether it
    reads that. `members` has a row for each factor, with the variable in each place.
    """
    rules, members, order, known = spans((rules, members, order, known))
    places = len(members) // len(order)
    for position in range(len(order)):
        row = order[position]
        for rule in range(0, len(rules), 3 + places):
            target = members[row * places + rules[rule + 2]]
            is_usable = known[target] == 0
            for place in range(places):
                if rules[rule + 3 + place] and known[members[row * places + place]] == 0:
                    is_usable = False
            if is_usable:
                call_rows(rules[rule], rules[rule + 1], row, row + 1)
                known[target] = 1
