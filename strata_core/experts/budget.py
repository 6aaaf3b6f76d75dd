"""Parses the size of a cache: auto, a number of slots, bytes, or a percentage of the experts."""

import re
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral
from typing import Literal

from strata_core.util.errors import InputError, quoted, spelt

_FORM = re.compile(r"(\d{1,18}(?:\.\d{1,9})?|\.\d{1,9})\s*(%|b|[kmgt](?:i?b)?|)", re.ASCII)


@dataclass(frozen=True)
class Budget:
    unit: Literal["auto", "slots", "bytes", "share"]
    amount: Fraction = Fraction(0)


def parse_budget(given: str | int, name: str = "expert cache") -> Budget:
    """Parses a cache size. Units are binary however they are spelt, as for VRAM: 8GB is 8GiB."""
    text = spelt(given).lower() if isinstance(given, str | Integral) else ""
    if text == "auto":
        return Budget("auto")
    if match := _FORM.fullmatch(text):
        amount, suffix = Fraction(match[1]), match[2]
        if suffix == "%" and amount <= 100:
            return Budget("share", amount / 100)
        if suffix == "" and "." not in text:
            return Budget("slots", amount)
        if suffix not in ("%", ""):
            return Budget("bytes", amount * 1024 ** "bkmgt".index(suffix[0]))
    raise InputError(
        f"the {name} must be auto, a number of slots, a size such as 4GiB, or up to 100%, not {quoted(given)}"
    )
