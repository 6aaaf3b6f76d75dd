"""The build target and wave sizes that follow from an AMD architecture's name."""

import re

from strata_core.runtime.interface import BackendError

_FIRST_RDNA = 10


def build_target(architecture: str) -> str:
    """The name without features: gfx942 for gfx942:sramecc+:xnack-. Code built so runs with either setting."""
    if not (match := re.fullmatch(r"(gfx[0-9]{2,3}[0-9a-f])(:[a-z]+[+-])*", architecture)):
        raise BackendError(f"{architecture!r} is not an AMD architecture such as gfx1151")
    return match[1]


def wave_widths(target: str) -> tuple[int, ...]:
    """The wave sizes, with the default first. A name's last two characters are its minor version and stepping."""
    return (32, 64) if int(target.removeprefix("gfx")[:-2]) >= _FIRST_RDNA else (64,)
