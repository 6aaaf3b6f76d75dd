"""Checks the arguments that users give."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from strata_core.util.errors import InputError, quoted


def checked_array(given: ArrayLike, name: str, kinds: str, shape: tuple[int | None, ...] = ()) -> NDArray[Any]:
    """Returns the argument as an array. `kinds` are NumPy's letters for the dtypes allowed. Any `shape` is checked."""
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array on the host: {error}") from None
    if array.size and array.dtype.kind not in kinds:
        raise InputError(f"{name} must hold {'numbers' if 'f' in kinds else 'integers'}, not {array.dtype}")
    if shape:
        check_shape(array.shape, name, shape)
    return array


def check_shape(given: tuple[int, ...], name: str, shape: tuple[int | None, ...]) -> None:
    """None in `shape` allows any size."""
    if len(given) != len(shape) or any(size not in (None, has) for size, has in zip(shape, given, strict=False)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(f"{name} has shape {list(given)}, and must have [{wanted}]")


def checked_integer(given: object, name: str, least: int, most: int) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or not least <= int(given) <= most:
        raise InputError(f"{name} must be an integer from {least} to {most:,}, not {quoted(given)}")
    return int(given)
