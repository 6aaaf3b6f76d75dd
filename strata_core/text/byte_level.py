"""Byte-level BPE vocabularies, which a GGUF file calls "gpt2"."""

import logging
from collections.abc import Mapping
from typing import Any

from strata_core.text.splitting import SPLITTINGS, Splitting
from strata_core.text.vocabulary import flag, listed_bpe
from strata_core.util.errors import ModelFileError

# A visible Latin-1 byte is spelt as itself, and the other bytes, in order, as U+0100 and up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class ByteLevel:
    prefix = b""

    def __init__(self, metadata: Mapping[str, object], tokens: list[str]) -> None:
        self._splitting = splitting = _splitting(metadata)
        self._composes = flag(metadata, "tokenizer.ggml.normalizer.nfc", splitting.composes)
        self._bpe = listed_bpe(metadata, tokens, ignore_merges=splitting.whole_words)
        self.adds_bos = splitting.adds_bos
        self.usual_ids: Mapping[str, int] = {}

    def encoder(self, with_prefix: bool) -> Any:
        import tokenizers
        from tokenizers import pre_tokenizers

        encoder = tokenizers.Tokenizer(self._bpe)  # which shares the vocabulary, and does not copy it
        if self._composes:
            encoder.normalizer = tokenizers.normalizers.NFC()
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in self._splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        encoder.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        return encoder

    def token_bytes(self, text: str, kind: int) -> bytes:
        is_spelt = all(letter in _BYTE_OF for letter in text)
        return bytes(_BYTE_OF[letter] for letter in text) if is_spelt else text.encode()


def _splitting(metadata: Mapping[str, object]) -> Splitting:
    if "tokenizer.ggml.pre" not in metadata:
        logging.getLogger("strata").warning(
            "the model file does not name its pre-tokenizer (tokenizer.ggml.pre), so GPT-2's is assumed; "
            "if the model has another, its answers will be worse"
        )
    name = str(metadata.get("tokenizer.ggml.pre", "default"))
    if name not in SPLITTINGS:
        raise ModelFileError(f"pre-tokenizer {name!r:.80} is not supported; these are: {', '.join(SPLITTINGS)}")
    return SPLITTINGS[name]
