"""Progress bars, on stderr."""

from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


def progress(label: str, total: int, unit: str) -> "tqdm[NoReturn]":
    """Returns a progress bar that stays hidden for the first half second. A unit of "B" counts bytes."""
    from tqdm import tqdm

    return tqdm(desc=label, total=total, unit=unit, unit_scale=unit == "B", delay=0.5, mininterval=0.5)
