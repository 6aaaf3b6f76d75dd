"""Converts text to token ids and back, with the byte-level BPE vocabulary in a GGUF file's metadata."""

import codecs
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from strata_core.text.splitting import SPLITTINGS, Splitting
from strata_core.util.errors import InputError, ModelFileError, quoted

# Values of tokenizer.ggml.token_type. Control and user-defined tokens are stored as plain text, the rest as bytes.
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
MAX_ADDED_CHARACTERS = 1 << 22  # of those two kinds together; the search for them takes 100 bytes for each

# Many files name only one of the tokens that their model ends a turn with.
END_OF_TURN = frozenset(
    (
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|eot|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<end_of_turn>",
    )
)

# gpt-oss reasons and answers in channels, which its text would run together without these.
CHANNEL_MARKS = frozenset(("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"))

# Byte-level BPE spells a visible Latin-1 byte as itself, and the other bytes, in order, as U+0100 and up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class Detokenizer:
    """Turns ids into text as they arrive. A token may end inside a character, whose bytes then wait for the rest."""

    def __init__(self, bytes_of: Callable[[int], bytes]) -> None:
        self._bytes_of = bytes_of
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        return self._utf8.decode(self._bytes_of(token))

    def flush(self) -> str:
        """Ends the text, and returns U+FFFD for an unfinished character."""
        return self._utf8.decode(b"", final=True)


class Tokenizer:
    def __init__(self, metadata: Mapping[str, object]) -> None:
        splitting = _splitting(metadata)
        self._tokens = _strings(metadata, "tokenizer.ggml.tokens")
        if not self._tokens:
            raise ModelFileError("the model file's vocabulary is empty; pass token ids instead of text")
        self._types = _token_types(metadata, len(self._tokens))
        added = {int(i): self._tokens[i] for i in np.flatnonzero(np.isin(self._types, (CONTROL, USER_DEFINED)))}
        if sum(map(len, added.values())) > MAX_ADDED_CHARACTERS:
            raise ModelFileError(f"the model file's added tokens pass the limit of {MAX_ADDED_CHARACTERS:,} characters")
        self.size = len(self._tokens)
        self.control_ids = {text: i for i, text in added.items() if text and self._types[i] == CONTROL}
        # Other user-defined tokens, such as runs of spaces, are ordinary text.
        self.marker_ids = {text: i for i, text in added.items() if text[:1] + text[-1:] in ("<>", "[]")}
        self.marker_ids |= self.control_ids
        bpe = _bpe(self._tokens, _strings(metadata, "tokenizer.ggml.merges"), splitting)
        self._encoder = _encoder(bpe, added.values(), splitting)
        self._plain_encoder = _encoder(bpe, (text for text in added.values() if text not in self.marker_ids), splitting)

        bos, eos, eot, eom = (_token_id(metadata, role, len(self._tokens)) for role in ("bos", "eos", "eot", "eom"))
        self.bos_text = "" if bos is None else self.decode([bos])
        self.eos_text = "" if eos is None else self.decode([eos])
        self._prefix = _prefix(metadata, bos, by_default=splitting.adds_bos and bos is not None)

        ends = {text: i for i, text in added.items() if text in END_OF_TURN and self._types[i] == CONTROL}
        self._shown = CHANNEL_MARKS if "<|return|>" in ends else frozenset()
        if self._shown:  # In gpt-oss's format <|end|> closes the reasoning, and the answer follows.
            ends.pop("<|end|>", None)
        self.stop_ids = frozenset(i for i in (eos, eot, eom, *ends.values()) if i is not None)

    def encode(self, text: str, add_bos: bool = True) -> list[int]:
        """Tokenizes text, with BOS only if the model takes one. A chat template's output needs `add_bos=False`."""
        if not isinstance(text, str):
            raise InputError(f"text must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from None
        # Only the library's batch calls release the GIL.
        ids: list[int] = self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self._prefix + ids if add_bos else ids

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """Tokenizes each text with no BOS, and spells out any control token or marker that it holds."""
        return [each.ids for each in self._plain_encoder.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Iterable[int]) -> str:
        """Inverts `encode`, so the text includes control tokens."""
        return b"".join(map(self._bytes, ids)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """Returns a token's bytes, or none for an id in the padding that a model's logits may have."""
        return b"" if token >= len(self._tokens) else self._bytes(token)

    def stream(self, showing: Collection[int] = ()) -> Detokenizer:
        """Returns an incremental detokenizer for display, which leaves out control tokens that are not in `showing`."""
        return Detokenizer(lambda token: self._bytes(token) if token in showing else self._shown_bytes(token))

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yields the text of tokens as they arrive. A piece is never empty, and never part of a character."""
        stream = self.stream()
        yield from filter(None, map(stream.push, tokens))
        if rest := stream.flush():
            yield rest

    def _bytes(self, token: int) -> bytes:
        if not _is_integer(token) or not 0 <= token < len(self._tokens):
            raise InputError(f"a token id must be an integer from 0 to {len(self._tokens) - 1}, not {quoted(token)}")
        text, kind = self._tokens[token], self._types[token]
        if kind == UNUSED:
            return b""
        if kind in (CONTROL, USER_DEFINED) or not all(letter in _BYTE_OF for letter in text):
            return text.encode()
        return bytes(_BYTE_OF[letter] for letter in text)

    def _shown_bytes(self, token: int) -> bytes:
        if _is_integer(token) and token >= len(self._tokens):
            raise ModelFileError(f"the model chose token {token}, but its file's vocabulary has {len(self._tokens):,}")
        data = self._bytes(token)
        return b"" if self._types[token] == CONTROL and self._tokens[token] not in self._shown else data


def _bpe(tokens: list[str], merges: list[str], splitting: Splitting) -> Any:
    import tokenizers

    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    pairs: list[Any] = [tuple(merge.split(" ")) for merge in merges]
    for merge, pair in zip(merges, pairs, strict=True):
        # The library reports a missing half itself, but can panic over a missing result.
        if len(pair) != 2 or pair[0] + pair[1] not in vocabulary:
            raise ModelFileError(f"tokenizer.ggml.merges holds {merge!r:.80}, which is not two halves of a token")
    try:
        return tokenizers.models.BPE(vocabulary, pairs, ignore_merges=splitting.whole_words)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelFileError(f"tokenizer.ggml.merges does not fit the vocabulary: {str(error)!r:.160}") from None


def _encoder(bpe: Any, added: Iterable[str], splitting: Splitting) -> Any:
    import tokenizers
    from tokenizers import pre_tokenizers

    encoder = tokenizers.Tokenizer(bpe)  # which shares the vocabulary, and does not copy it
    if splitting.composes:
        encoder.normalizer = tokenizers.normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    encoder.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    encoder.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added])
    return encoder


def _splitting(metadata: Mapping[str, object]) -> Splitting:
    model = str(metadata.get("tokenizer.ggml.model", "none"))
    if model in ("no_vocab", "none"):
        raise ModelFileError(f"the model file has no vocabulary (tokenizer {model!r}); pass token ids instead of text")
    if model != "gpt2":
        raise ModelFileError(f"tokenizer {model!r:.80} is not supported; only byte-level BPE ('gpt2') is")
    name = str(metadata.get("tokenizer.ggml.pre", "default"))
    if name not in SPLITTINGS:
        raise ModelFileError(f"pre-tokenizer {name!r:.80} is not supported; these are: {', '.join(SPLITTINGS)}")
    return SPLITTINGS[name]


def _strings(metadata: Mapping[str, object], key: str) -> list[str]:
    strings = metadata.get(key)
    if isinstance(strings, np.ndarray):  # An empty array has no element to tell its type by.
        strings = strings.tolist()
    if not isinstance(strings, list):
        raise ModelFileError(f"{key} is missing or is not a list")
    try:
        "".join(strings).encode()
    except (TypeError, UnicodeEncodeError):
        raise ModelFileError(f"{key} holds something other than UTF-8 strings") from None
    return strings


def _token_types(metadata: Mapping[str, object], count: int) -> list[int]:
    types = np.asarray(metadata.get("tokenizer.ggml.token_type", np.full(count, NORMAL)))
    if types.shape != (count,) or types.dtype.kind not in "iu":
        raise ModelFileError(f"tokenizer.ggml.token_type must hold one integer for each of the {count} tokens")
    return list(types.tolist())


def _token_id(metadata: Mapping[str, Any], role: str, count: int) -> int | None:
    key = f"tokenizer.ggml.{role}_token_id"
    if key not in metadata:
        return None
    if not _is_integer(metadata[key]) or not 0 <= metadata[key] < count:
        raise ModelFileError(f"{key} must be an integer from 0 to {count - 1}, not {quoted(metadata[key])}")
    return int(metadata[key])


def _prefix(metadata: Mapping[str, object], bos: int | None, by_default: bool) -> list[int]:
    asks = metadata.get("tokenizer.ggml.add_bos_token", by_default)
    if not isinstance(asks, int | np.integer | np.bool_):
        raise ModelFileError("tokenizer.ggml.add_bos_token must be true or false")
    if not asks:
        return []
    if bos is None:
        raise ModelFileError("tokenizer.ggml.add_bos_token is set, but tokenizer.ggml.bos_token_id is missing")
    return [bos]


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
