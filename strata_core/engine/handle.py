"""What the objects that users hold have in common: a backend of their own, a lock, and an end."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from strata_core.runtime.backend import Backend
from strata_core.runtime.command_list import CommandCache
from strata_core.util.errors import InputError, quoted

_KEPT_STEPS = 1024  # several shapes for each layer of the deepest models


class Handle:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.RLock()
        self._steps = CommandCache(backend.record, _KEPT_STEPS)
        self._is_closed = False
        self._at_close = ExitStack()
        self._at_close.enter_context(backend)

    @contextmanager
    def _opening(self) -> Iterator[None]:
        """Around a constructor's work, so that a failure gives back what it had taken."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise self._closed_error()
            yield

    def _closed_error(self) -> InputError:
        return InputError(f"this {type(self).__name__} has been closed")

    def close(self) -> None:
        """Give back all memory, mappings and threads. Closing twice is harmless."""
        with self._lock:
            if not self._is_closed:
                with self._at_close:
                    self.__dict__ = {"_lock": self._lock, "_is_closed": True}  # lets go of the steps and the file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def checked_array(given: ArrayLike, name: str, kinds: str, shape: tuple[int | None, ...] = ()) -> NDArray[Any]:
    """`kinds` are NumPy's letters for the dtypes allowed. The shape is checked if one is given."""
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
