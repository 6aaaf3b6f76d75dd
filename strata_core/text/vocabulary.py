"""Reads the `tokenizer.ggml` keys of a GGUF file, and says what each kind of vocabulary must provide."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from strata_core.util.errors import ModelFileError, quoted

# Values of tokenizer.ggml.token_type. Control and user-defined tokens are stored as plain text.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class Vocabulary(Protocol):
    adds_bos: bool  # unless the file says otherwise
    usual_ids: Mapping[str, int]  # by role, such as "bos", for a file that does not give them
    prefix: bytes  # which the encoder puts before each run of text between added tokens

    def encoder(self, with_prefix: bool) -> Any:
        """Returns a new `tokenizers.Tokenizer`, with no added tokens."""

    def token_bytes(self, text: str, kind: int) -> bytes:
        """Returns the bytes that the file's spelling of a token stands for, if it is not an added one."""


def strings(metadata: Mapping[str, object], key: str) -> list[str]:
    found = metadata.get(key)
    if isinstance(found, np.ndarray):  # An empty array has no element to tell its type by.
        found = found.tolist()
    if not isinstance(found, list):
        raise ModelFileError(f"{key} is missing or is not a list")
    try:
        "".join(found).encode()
    except (TypeError, UnicodeEncodeError):
        raise ModelFileError(f"{key} holds something other than UTF-8 strings") from None
    return found


def listed_bpe(metadata: Mapping[str, object], tokens: list[str], **options: Any) -> Any:
    """Returns a `tokenizers.models.BPE` with the merges that the file lists."""
    import tokenizers

    vocabulary, merges = dict(zip(tokens, range(len(tokens)), strict=True)), strings(metadata, "tokenizer.ggml.merges")
    pairs: list[Any] = [tuple(merge.split(" ")) for merge in merges]
    for merge, pair in zip(merges, pairs, strict=True):
        # The library reports a missing half itself, but can panic over a missing result.
        if len(pair) != 2 or pair[0] + pair[1] not in vocabulary:
            raise ModelFileError(f"tokenizer.ggml.merges holds {merge!r:.80}, which is not two halves of a token")
    try:
        return tokenizers.models.BPE(vocabulary, pairs, **options)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelFileError(f"tokenizer.ggml.merges does not fit the vocabulary: {str(error)!r:.160}") from None


def token_types(metadata: Mapping[str, object], count: int) -> list[int]:
    types = np.asarray(metadata.get("tokenizer.ggml.token_type", np.full(count, NORMAL)))
    if types.shape != (count,) or types.dtype.kind not in "iu":
        raise ModelFileError(f"tokenizer.ggml.token_type must hold one integer for each of the {count} tokens")
    return list(types.tolist())


def token_id(metadata: Mapping[str, Any], role: str, count: int, default: int | None = None) -> int | None:
    key = f"tokenizer.ggml.{role}_token_id"
    if (token := metadata.get(key, default)) is None:
        return None
    if not is_integer(token) or not 0 <= token < count:
        raise ModelFileError(f"{key} must be an integer from 0 to {count - 1}, not {quoted(token)}")
    return int(token)


def flag(metadata: Mapping[str, object], key: str, default: bool) -> bool:
    if not isinstance(value := metadata.get(key, default), int | np.integer | np.bool_):
        raise ModelFileError(f"{key} must be true or false")
    return bool(value)


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
