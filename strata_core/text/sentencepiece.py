"""SentencePiece BPE vocabularies, which a GGUF file calls "llama" or "gemma4"."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from strata_core.text.vocabulary import BYTE, NORMAL, UNKNOWN, flag, listed_bpe
from strata_core.util.errors import ModelFileError

SPACE = "\u2581"
MAX_PIECE_CHARACTERS = 512  # SentencePiece's own limit; finding a piece's merges takes the square of its length
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Pieces:
    """BPE over characters, with U+2581 for a space, and pieces for the bytes of any character that has none."""

    adds_bos = True
    usual_ids: Mapping[str, int]
    prefix: bytes
    _bpe: Any

    def encoder(self, with_prefix: bool) -> Any:
        import tokenizers
        from tokenizers import normalizers

        encoder = tokenizers.Tokenizer(self._bpe)
        spaces = normalizers.Replace(" ", SPACE)
        prefix = [normalizers.Prepend(SPACE)] if with_prefix and self.prefix else []
        encoder.normalizer = normalizers.Sequence([*prefix, spaces])
        return encoder

    def token_bytes(self, text: str, kind: int) -> bytes:
        if kind == BYTE and (byte := _BYTE_PIECE.fullmatch(text)):
            return bytes.fromhex(byte[1])
        return text.replace(SPACE, " ").encode()


class SentencePiece(Pieces):
    def __init__(self, metadata: Mapping[str, object], tokens: list[str], types: list[int]) -> None:
        import tokenizers

        scores = np.asarray(metadata.get("tokenizer.ggml.scores", ()))
        if scores.shape != (len(tokens),) or scores.dtype.kind not in "fiu" or np.isnan(scores).any():
            raise ModelFileError(f"tokenizer.ggml.scores must hold one number for each of the {len(tokens)} tokens")
        typed = zip(tokens, scores.tolist(), types, strict=True)
        merges = _merges({text: score for text, score, kind in typed if kind == NORMAL})
        ids = dict(zip(tokens, range(len(tokens)), strict=True))
        unknown = tokens[types.index(UNKNOWN) if UNKNOWN in types else 0]
        self._bpe = tokenizers.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        self.prefix = b" " if flag(metadata, "tokenizer.ggml.add_space_prefix", True) else b""
        self.usual_ids = {"bos": 1, "eos": 2}


class MergedPieces(Pieces):
    """Gemma 4's vocabulary, whose file lists the merges."""

    def __init__(self, metadata: Mapping[str, object], tokens: list[str]) -> None:
        self._bpe, self.prefix, self.usual_ids = listed_bpe(metadata, tokens, byte_fallback=True), b"", {}


def _merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """Returns ranked merges for pieces that have only scores. Any two may join if they make a piece, the best first."""
    if max(map(len, scores), default=0) > MAX_PIECE_CHARACTERS:
        raise ModelFileError(f"tokenizer.ggml.tokens holds a piece of over {MAX_PIECE_CHARACTERS} characters")
    cuts = ((piece[:cut], piece[cut:]) for piece in scores for cut in range(1, len(piece)))
    # On equal scores, as runs of spaces have, SentencePiece joins the leftmost pair. That one has grown the longest.
    return sorted(
        (pair for pair in cuts if pair[0] in scores and pair[1] in scores),
        key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])),
    )
