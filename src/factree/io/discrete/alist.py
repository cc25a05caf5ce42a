"""MacKay's lists of a sparse parity-check matrix: the checks of each bit, then the reverse."""

import itertools
from pathlib import Path

import numpy as np

from factree.discrete.domain import MOST_VARIABLES
from factree.discrete.factor_graph import FactorGraph
from factree.io.discrete.formats import Options
from factree.io.discrete.text import Source, Words


def _lists(words: Words, degrees: list[int], wanted: str, most: int) -> list[list[int]]:
    """Numbered from 0. Zeros in the file are padding, which some writers leave out."""
    lists = []
    for degree in degrees:
        lists.append([number - 1 for number in words.integers(degree, wanted, 1, most)])
        if len(set(lists[-1])) < degree:
            raise words.error(words.taken - 1, f"this list has {wanted} twice.")
        while words.words[words.taken : words.taken + 1] == ["0"]:
            words.taken += 1
    return lists


def read(path: Path, options: Options) -> FactorGraph:
    """The variables are the family "bit"."""
    words = Words(Source(path))
    bits, checks = words.integers(2, "the counts of bits and checks", 1, MOST_VARIABLES)
    most_checks, most_bits = words.integers(2, "the largest degrees")
    bit_degrees = words.integers(bits, "a bit's degree", 0, most_checks)
    check_degrees = words.integers(checks, "a check's degree", 0, most_bits)
    by_bit = _lists(words, bit_degrees, "a check", checks)
    first_of_checks = words.taken
    by_check = _lists(words, check_degrees, "a bit", bits)
    words.finish()
    ones = {(bit, check) for bit, own in enumerate(by_bit) for check in own}
    if odd_ones := ones ^ {(bit, check) for check, own in enumerate(by_check) for bit in own}:
        bit, check = min(odd_ones)
        complaint = f"the two halves disagree on whether bit {bit + 1} is in check {check + 1}."
        raise words.error(first_of_checks, complaint)
    graph = FactorGraph()
    graph.add_variables("bit", bits)
    for _, run in itertools.groupby(filter(None, by_check), len):
        graph.add_parity(np.array(list(run)))
    if empty := check_degrees.count(0):
        graph.notes.append(f"Left out {empty:,} checks that have no bits.")
    return graph
