"""Lets a serial kernel offer pieces of its work to whatever helpers stand by.

A board is an array of integers that outlives the kernel's calls, so a helper need not return to
Python between them. The owner takes pieces too, and never waits for a helper to arrive.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.runtime import team
from factree.runtime.kernel import inline
from factree.runtime.library import give_way
from factree.runtime.simd import INTEGER, Code, intrinsic

Board: TypeAlias = NDArray[np.int64]

# Pieces are numbered through the board's life. Words that threads spin on have their own lines.
_OFFERED = 0
_CLAIMED = 1
_FIRST = 2
PIECES = 3
SUBJECT = 4
PROGRESS = 8
_FINISHED = 16
IS_OPEN = 24
HELPERS = 25
DEMAND = 26
NO_PIECE = -1


def new_board() -> Board:
    return np.zeros(32, np.int64)


@intrinsic(INTEGER)
def _exchange(code: Code, span: Any, index: Any, old: Any, new: Any) -> Any:
    """Store `new` if the word is `old`. Returns what it was."""
    outcome = code.builder.cmpxchg(code.pointer(span, index), old, new, "acq_rel", "acquire")
    return code.builder.extract_value(outcome, 0)


@inline
def offer(board: Board, subject: int, pieces: int) -> None:
    board[_FIRST] = board[_OFFERED]
    board[PIECES] = pieces
    board[SUBJECT] = subject
    board[PROGRESS] = 0
    team.atomic_add(board, _OFFERED, pieces)


@inline
def claim(board: Board) -> int:
    """The next piece of the present offer, counted from 0, or NO_PIECE."""
    while True:
        number = team.atomic_load(board, _CLAIMED)
        if number >= team.atomic_load(board, _OFFERED):
            return NO_PIECE
        if _exchange(board, _CLAIMED, number, number + 1) == number:
            piece: int = number - board[_FIRST]
            return piece


@inline
def finish(board: Board) -> None:
    team.atomic_add(board, _FINISHED, 1)


@inline
def wait_for_pieces(board: Board) -> None:
    team.wait_until(board, _FINISHED, board[_OFFERED])


@inline
def await_piece(board: Board) -> int:
    """For a helper: `claim`, or NO_PIECE once the board has been closed for a while."""
    turns = 0
    while turns < team.LINGER_TURNS:
        piece = claim(board)
        if piece != NO_PIECE:
            return piece
        give_way()
        turns = 0 if team.atomic_load(board, IS_OPEN) else turns + 1
    team.atomic_add(board, HELPERS, -1)
    return NO_PIECE


def call_helpers(board: Board, stand_by: Callable[[], object], threads: int) -> None:
    """Have other threads run `stand_by`, a kernel that loops over `await_piece`."""

    def serve(crew: team.Crew) -> None:
        if crew.is_helper:
            stand_by()

    board[HELPERS] = threads - 1
    team.run(serve, threads=threads)
