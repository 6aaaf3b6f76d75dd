"""Reads files of routing within a limit, and writes them without replacing a file of another kind."""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from strata_core.errors import InputError, quoted
from strata_core.files import published
from strata_core.sizes import format_size

_BLOCK = 1 << 16


def _checked_name(path: object) -> str:
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str) or not name:
        raise InputError(f"a file's name must be a path that is not empty, not {quoted(path)}")
    return name


def _cause(error: Exception) -> object:
    return getattr(error, "strerror", None) or error


def first_bytes(path: str) -> bytes:
    """Nothing, unless it is an ordinary file that can be read."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(_BLOCK)
    return b""


def read_limited(path: str | os.PathLike[str], limit_for: Callable[[bytes], int]) -> bytes:
    """`limit_for` gives the most bytes that a file may have, from its first ones."""
    name = _checked_name(path)
    try:
        # A named pipe with no writer is then empty, and not a wait without end.
        with open(name, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            data = bytearray(file.read(_BLOCK))
            size, limit = os.fstat(file.fileno()).st_size, limit_for(bytes(data))
            while max(size, len(data)) <= limit and (block := file.read(_BLOCK)):
                data += block
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {name!r}: {_cause(error)}") from None
    if max(size, len(data)) > limit:
        raise InputError(f"{name!r} is not a profile or a hotlist: it is larger than {format_size(limit)}")
    return bytes(data)


class Target:
    """A file to be written later. Constructing one proves that it can be, and that nothing else would be lost.

    `is_replaceable` judges a file that is already there by its first bytes, and `refusal` says what is wrong with it.
    """

    def __init__(self, path: str | os.PathLike[str], is_replaceable: Callable[[bytes], bool], refusal: str) -> None:
        self._name, self._is_replaceable, self._refusal = _checked_name(path), is_replaceable, refusal
        try:
            self.path = Path(os.path.realpath(self._name))  # the program may change folder, and a link should stay one
            if self._name.endswith("/"):
                raise IsADirectoryError("it is a folder's name")
            self._check()
            tempfile.TemporaryFile(dir=self.path.parent).close()
        except (OSError, ValueError) as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> InputError:
        return InputError(f"cannot write {self._name!r}: {_cause(error)}")

    def _check(self) -> None:
        try:
            mode = self.path.stat().st_mode
        except FileNotFoundError:
            return
        if not stat.S_ISREG(mode):
            raise FileExistsError("it is not an ordinary file")
        with self.path.open("rb") as file:
            if (start := file.read(_BLOCK)) and not self._is_replaceable(start):
                raise FileExistsError(self._refusal)
        if not os.access(self.path, os.W_OK):  # a rename would pay no heed to this
            raise PermissionError("it is read-only")

    def write(self, data: bytes) -> None:
        try:
            self._check()  # again, as a run may last for days
            with published(self.path) as draft:
                draft.write_bytes(data)
        except OSError as error:
            raise self._failure(error) from None
