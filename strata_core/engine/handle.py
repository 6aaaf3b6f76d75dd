"""The base of the objects that users hold: each has a backend of its own, a lock, and `close`."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from strata_core.runtime.backend import Backend
from strata_core.util.errors import InputError


class Handle:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.RLock()
        self._is_closed = False
        self._at_close = ExitStack()
        self._at_close.enter_context(backend)

    @contextmanager
    def _opening(self) -> Iterator[None]:
        """Wraps a constructor's work, so that a failure gives back what it had taken."""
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
                with self._at_close:  # the new attributes let go of the recorded graphs and the file
                    self.__dict__ = {"_lock": self._lock, "_is_closed": True}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
