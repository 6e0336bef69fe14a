"""Check the numbers that users pass or have saved, and write numbers into messages."""

import math
from collections.abc import Mapping
from fractions import Fraction
from numbers import Rational, Real
from typing import Any

_LARGEST_DENOMINATOR = 10**6  # of a fraction that someone would write as a float, such as 1 / 3


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return the argument ``name`` as an ``int``, or raise. A float such as ``1e4`` is accepted."""
    message = f"{name} must be a whole number of at least {minimum}, got {value!r}."
    _check_real(value, message)
    if not minimum <= value < math.inf or value != int(value):
        raise ValueError(message)
    return int(value)


def positive_ratio(name: str, value: Any) -> Fraction:
    """Return the fraction that the argument ``name`` means, or raise.

    That is 1/10 for ``0.1``, and 1/3 for ``1 / 3``, so that counts over a long run are exact.
    """
    message = f"{name} must be a finite number above 0, got {value!r}."
    _check_real(value, message)
    if not 0 < value < math.inf:
        raise ValueError(message)
    written = Fraction(str(value))
    simple = written.limit_denominator(_LARGEST_DENOMINATOR)
    is_rounded = not isinstance(value, Rational) and float(simple) == float(written)
    return simple if is_rounded else written


def _check_real(value: object, message: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(message)


def check_format(state: Mapping[str, object], hook: str, newest: int) -> None:
    """Raise unless the ``format_version`` of a saved state is from 1 to ``newest``.

    ``hook`` is what the error calls the state's owner.
    """
    version = state.get("format_version")
    if version not in range(1, newest + 1):
        raise ValueError(
            f"{hook}'s saved state has format {version!r}, and this torchrl_ext reads up to format "
            f"{newest}. If it is newer, upgrade torchrl_ext. Otherwise the state is damaged, or "
            "is another hook's."
        )


def amount(number: Fraction | int, unit: str) -> str:
    """Write a number with its unit, which is given in the plural: "1 update", "0.25 updates"."""
    if number == 1:
        return f"1 {unit.removesuffix('s')}"
    if number < 1:
        return f"{float(number):.3g} {unit}"
    digits = f"{float(number):,.2f}".rstrip("0").rstrip(".")
    return f"{digits} {unit}"


def some(names: list[str]) -> str:
    """Name the first two, and count the rest: "a, b and 3 more"."""
    if len(names) <= 2:
        return ", ".join(names)
    return f"{names[0]}, {names[1]} and {len(names) - 2} more"
