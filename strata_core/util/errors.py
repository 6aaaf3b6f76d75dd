"""The errors that a user can cause. Each message is one line that names the cause."""

from os import PathLike


class StrataError(Exception):
    """Base class of every error that a user can cause."""


class ModelFileError(StrataError):
    """A model file is missing, damaged, or holds something that is not supported."""


class BackendError(StrataError):
    """A backend is absent, failed to build, or its device reported a failure."""


class InputError(StrataError, ValueError):
    """An argument, a flag or a setting has a value that cannot be used."""


class ParameterError(InputError):
    """A part of a request cannot be used. `param` names it as OpenAI's chat API does, and `code` names the fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


def file_error(path: PathLike[str], problem: str) -> ModelFileError:
    return ModelFileError(f"{str(path)!r} {problem}")


def spelt(value: object) -> str:
    """Returns a caller's value as text to parse, or "" for an integer of over 4,300 digits, which Python refuses."""
    try:
        return str(value).strip()
    except ValueError:
        return ""


def quoted(value: object) -> str:
    """Formats any value for an error message, as one short line with no control characters."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):
        return f"a value of type {type(value).__name__} that is too large to show"
    if not text.isprintable():  # an array takes several lines
        text = " ".join("".join(letter if letter.isprintable() else " " for letter in text[:1000]).split())
    return text if len(text) <= 80 else text[:77] + "..."
