"""What an architecture's name tells of it."""

import re

from strata_core.runtime.interface import BackendError

_FIRST_RDNA = 10


def build_target(architecture: str) -> str:
    """gfx942 for gfx942:sramecc+:xnack-. Code that is built without those features runs with either setting."""
    if not (match := re.fullmatch(r"(gfx[0-9]{2,3}[0-9a-f])(:[a-z]+[+-])*", architecture)):
        raise BackendError(f"{architecture!r} is not an AMD architecture such as gfx1151")
    return match[1]


def wave_widths(target: str) -> tuple[int, ...]:
    """The default comes first. A name's last two characters are its minor version and stepping."""
    return (32, 64) if int(target.removeprefix("gfx")[:-2]) >= _FIRST_RDNA else (64,)
