"""Converts text to token ids and back, with the vocabulary in a GGUF file's metadata."""

import codecs
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from strata_core.text.byte_level import ByteLevel
from strata_core.text.encoding import SECTION_CHARACTERS, encode_batch, encode_in_sections
from strata_core.text.end_tokens import ends_by_key, ends_by_text
from strata_core.text.sentencepiece import MergedPieces, SentencePiece
from strata_core.text.vocabulary import (
    CONTROL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Vocabulary,
    flag,
    is_integer,
    strings,
    token_id,
    token_types,
)
from strata_core.util.errors import InputError, ModelFileError, ParameterError, quoted

_ADDED = CONTROL, USER_DEFINED  # the types of token that are found in text before it is split
MAX_ADDED_CHARACTERS = 1 << 22  # of those two kinds together; the search for them takes 100 bytes for each
_UNSURE_TOKENS = 64  # at the end of a text that was cut, which the rest might have changed

# gpt-oss reasons and answers in channels, which its text would run together without these.
CHANNEL_MARKS = frozenset(("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"))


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
        model = _model(metadata)
        self._tokens = tokens = strings(metadata, "tokenizer.ggml.tokens")
        if not tokens:
            raise ModelFileError("the model file's vocabulary is empty; pass token ids instead of text")
        self.size, types = len(tokens), token_types(metadata, len(tokens))
        ends = ends_by_text(tokens, types)
        self._types = [CONTROL if kind == UNKNOWN else kind for kind in types]
        for token in ends.values():
            self._types[token] = CONTROL
        added = {i: tokens[i] for i, kind in enumerate(self._types) if kind in _ADDED}
        if sum(map(len, added.values())) > MAX_ADDED_CHARACTERS:
            raise ModelFileError(f"the model file's added tokens pass the limit of {MAX_ADDED_CHARACTERS:,} characters")
        self.control_ids = {text: i for i, text in added.items() if text and self._types[i] == CONTROL}
        self.separators = frozenset(self.control_ids.values())  # the tokens that may stand between messages
        # Other user-defined tokens, such as runs of spaces, are ordinary text.
        self.marker_ids = {text: i for i, text in added.items() if text[:1] + text[-1:] in ("<>", "[]")}
        self.marker_ids |= self.control_ids
        self._vocabulary = vocabulary = _vocabulary(model, metadata, tokens, types)
        self._encoder = _encoder(vocabulary, added.values())
        ordinary = [text for text in added.values() if text not in self.marker_ids]
        self._plain_encoder = plain = _encoder(vocabulary, ordinary)
        self._exact_encoder = _encoder(vocabulary, ordinary, with_prefix=False) if vocabulary.prefix else plain

        bos, eos = (token_id(metadata, role, self.size, vocabulary.usual_ids.get(role)) for role in ("bos", "eos"))
        self.bos_text = "" if bos is None else self.decode([bos])
        self.eos_text = "" if eos is None else self.decode([eos])
        self._prefix = _prefix(metadata, bos, by_default=vocabulary.adds_bos and bos is not None)

        self._shown = CHANNEL_MARKS if ends.keys() & {"<|return|>", "<|flush|>"} else frozenset()
        if self._shown:  # In gpt-oss's format <|end|> closes the reasoning, and the answer follows.
            ends.pop("<|end|>", None)
        self.stop_ids = frozenset([*ends.values(), *ends_by_key(metadata, self.size), *([] if eos is None else [eos])])

    def encode(self, text: str, add_bos: bool = True) -> list[int]:
        """Tokenizes text, with BOS only if the model takes one. A chat template's output needs `add_bos=False`."""
        return list(self.encode_lazily(text, add_bos))

    def encode_lazily(self, text: str, add_bos: bool = True) -> Iterator[int]:
        """Returns the same ids, and tokenizes little more of the text than those that are taken."""
        if not isinstance(text, str):
            raise InputError(f"text must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from None
        return chain(self._prefix if add_bos else (), encode_in_sections(self._encoder, text))

    def start_of(self, text: str, tokens: int) -> str:
        """Returns the text, or if it is large a start of it that has more than this many tokens."""
        characters = SECTION_CHARACTERS
        while characters < len(text) and len(self.encode(text[:characters])) <= tokens + _UNSURE_TOKENS:
            characters *= 2
        return text[:characters]

    def refuse_far_too_long(self, text: str, context: int, param: str = "prompt") -> None:
        """Refuses a large text whose start overflows the context. The caller counts any other's tokens anyway."""
        if len(self.start_of(text, context)) < len(text):
            message = f"the tokens of {len(text):,} characters overflow the context of {context:,}: send less"
            raise ParameterError(message, param, "context_length_exceeded")

    def encode_plain(self, texts: list[str], exact: bool = False) -> list[list[int]]:
        """Tokenizes each text with no BOS, and spells out any control token or marker that it holds.

        With `exact`, the tokens' bytes are just the text's, without the space that SentencePiece puts first.
        """
        encoder = self._exact_encoder if exact else self._plain_encoder
        if sum(map(len, texts)) <= SECTION_CHARACTERS:
            return encode_batch(encoder, texts)
        return [list(encode_in_sections(encoder, text)) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        """Inverts `encode`, so the text includes control tokens."""
        pieces, starts_run = [], True
        for token in ids:
            piece, is_added = self._bytes(token), self._types[token] in _ADDED
            pieces.append(piece.removeprefix(self._vocabulary.prefix) if starts_run and not is_added else piece)
            starts_run = is_added
        return b"".join(pieces).decode(errors="replace")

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
        if not is_integer(token) or not 0 <= token < len(self._tokens):
            raise InputError(f"a token id must be an integer from 0 to {len(self._tokens) - 1}, not {quoted(token)}")
        text, kind = self._tokens[token], self._types[token]
        if kind == UNUSED:
            return b""
        return text.encode() if kind in _ADDED else self._vocabulary.token_bytes(text, kind)

    def _shown_bytes(self, token: int) -> bytes:
        if is_integer(token) and token >= len(self._tokens):
            raise ModelFileError(f"the model chose token {token}, but its file's vocabulary has {len(self._tokens):,}")
        data = self._bytes(token)
        return b"" if self._types[token] == CONTROL and self._tokens[token] not in self._shown else data


def _model(metadata: Mapping[str, object]) -> str:
    model = str(metadata.get("tokenizer.ggml.model", "none"))
    if model in ("no_vocab", "none"):
        raise ModelFileError(f"the model file has no vocabulary (tokenizer {model!r}); pass token ids instead of text")
    if model not in ("gpt2", "llama", "gemma4"):
        known = "byte-level BPE ('gpt2') and SentencePiece ('llama' or 'gemma4')"
        raise ModelFileError(f"tokenizer {model!r:.80} is not supported; only {known} are")
    return model


def _vocabulary(model: str, metadata: Mapping[str, object], tokens: list[str], types: list[int]) -> Vocabulary:
    if model == "gpt2":
        return ByteLevel(metadata, tokens)
    return MergedPieces(metadata, tokens) if model == "gemma4" else SentencePiece(metadata, tokens, types)


def _encoder(vocabulary: Vocabulary, added: Iterable[str], with_prefix: bool = True) -> Any:
    import tokenizers

    encoder = vocabulary.encoder(with_prefix)
    encoder.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added])
    return encoder


def _prefix(metadata: Mapping[str, object], bos: int | None, by_default: bool) -> list[int]:
    if not flag(metadata, "tokenizer.ggml.add_bos_token", by_default):
        return []
    if bos is None:
        raise ModelFileError("tokenizer.ggml.add_bos_token is set, but tokenizer.ggml.bos_token_id is missing")
    return [bos]
