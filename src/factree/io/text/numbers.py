"""Reads ids and decimal numbers from bytes, inside kernels, exactly as Python would."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.runtime.kernel import inline
from factree.runtime.libc import parse_double

Bytes: TypeAlias = NDArray[np.uint8]

ZERO, PLUS, MINUS, POINT, COMMA, EXPONENT, COMMENT, NEWLINE, SPACE = b"0+-.,e#\n "
LOWER_CASE = 0x20  # the bit that makes a letter lower case
LONGEST_NUMBER = 400

# What was found in a number, as bit flags. A comma may group thousands, as in 10,000.
HAS_POINT = 1
HAS_DECIMAL_COMMA = 2
HAS_AMBIGUOUS_COMMA = 4
IS_MALFORMED = 8

_POWERS_OF_TEN = np.array([float(10**k) for k in range(23)])  # all exact


@inline
def ends_word(byte: int) -> bool:
    return byte <= SPACE or byte == COMMENT


@inline
def _is_digit(byte: int) -> bool:
    return ZERO <= byte <= ZERO + 9


@inline
def read_id(text: Bytes, at: int) -> tuple[Any, int, int]:
    """The id that starts at `at`, where it ends, and IS_MALFORMED or 0."""
    at += text[at] == PLUS
    start = at
    value = np.uint64(0)
    fits = True
    while _is_digit(text[at]):
        digit = np.uint64(text[at] - ZERO)
        fits &= bool(value <= (np.uint64(2**64 - 1) - digit) // np.uint64(10))
        value = value * np.uint64(10) + digit
        at += 1
    return value, at, 0 if fits and at > start and ends_word(text[at]) else IS_MALFORMED


@inline
def _round_correctly(text: Bytes, start: int, end: int, exponent: int, scratch: Bytes) -> float:
    """By the C library. The digits go to it with no decimal point, which depends on the locale."""
    length = 0
    for at in range(start, end):
        scratch[length] = text[at]
        length += _is_digit(text[at])
    scratch[length] = EXPONENT
    scratch[length + 1] = MINUS if exponent < 0 else PLUS
    exponent = min(abs(exponent), 9999)
    for place in range(5, 1, -1):
        scratch[length + place] = ZERO + exponent % 10
        exponent = exponent // 10
    scratch[length + 6] = 0
    value: float = parse_double(scratch)
    return value


@inline
def read_number(text: Bytes, at: int, scratch: Bytes) -> tuple[float, int, int]:
    """The number that starts at `at`, where it ends, and its flags."""
    sign = -1.0 if text[at] == MINUS else 1.0
    at += (text[at] == MINUS) | (text[at] == PLUS)
    start = at
    mantissa = 0.0
    exponent = 0
    flags = 0
    while _is_digit(text[at]):
        mantissa = mantissa * 10 + (text[at] - ZERO)
        at += 1
    digits = at - start
    if text[at] == POINT or text[at] == COMMA:
        flags = HAS_POINT if text[at] == POINT else HAS_DECIMAL_COMMA
        at += 1
        while _is_digit(text[at]):
            mantissa = mantissa * 10 + (text[at] - ZERO)
            at = at + 1
            exponent = exponent - 1
        if flags != HAS_POINT and exponent == -3 and 1 <= digits <= 3 and text[start] != ZERO:
            flags = HAS_AMBIGUOUS_COMMA if ends_word(text[at]) else flags
        elif flags != HAS_POINT and exponent == 0:  # a separator, as in "1, 2"
            flags = IS_MALFORMED
        digits -= exponent
    end = at
    if text[at] | LOWER_CASE == EXPONENT:
        direction = -1 if text[at + 1] == MINUS else 1
        power = 0
        at += 1 + ((text[at + 1] == MINUS) | (text[at + 1] == PLUS))
        digits *= _is_digit(text[at])
        while _is_digit(text[at]):
            power = min(power * 10 + text[at] - ZERO, 99999)
            at = at + 1
        exponent += direction * power
    if not (0 < digits <= LONGEST_NUMBER and ends_word(text[at])):
        return 0.0, at, IS_MALFORMED
    # Exact digits and an exact power of ten round only once (Clinger, 1990).
    if mantissa >= 2.0**53 or abs(exponent) >= len(_POWERS_OF_TEN):
        return sign * _round_correctly(text, start, end, exponent, scratch), at, flags
    if exponent < 0:
        return sign * mantissa / _POWERS_OF_TEN[-exponent], at, flags
    return sign * mantissa * _POWERS_OF_TEN[exponent], at, flags
