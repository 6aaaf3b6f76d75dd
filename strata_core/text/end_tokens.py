"""Finds the tokens that end an answer. Many files name only one of them, so the rest are known by their text."""

from collections.abc import Mapping

import numpy as np

from strata_core.text.vocabulary import NORMAL, UNUSED, token_id
from strata_core.util.errors import ModelFileError

_END_OF_TURN = """<|endoftext|> <|end_of_text|> <|im_end|> <|ifm|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|end|>
    <|return|> <|call|> <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <eos> </s> <EOT>
    _<EOT> [EOT] [EOS] [e~[ <\uff5cend\u2581of\u2581sentence\uff5c>"""
# An infill ends where padding, another file or another repository starts.
_END_OF_INFILL = """<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>
    <|file_sep|> <|plamo:file_separator|>"""
_TEXTS = frozenset(f"{_END_OF_TURN} {_END_OF_INFILL}".split())
_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"


def ends_by_text(tokens: list[str], types: list[int]) -> dict[str, int]:
    """Returns the ids of the usual end tokens. Early converters gave some the wrong type, so that hardly counts."""
    found = {text: i for i, text in enumerate(tokens) if text in _TEXTS and types[i] != UNUSED}
    if "</s>" in found and types[found["</s>"]] == NORMAL:  # In Qwen's vocabulary, for one, it is the HTML tag.
        del found["</s>"]
    return found


def ends_by_key(metadata: Mapping[str, object], count: int) -> set[int]:
    listed = np.asarray(metadata.get(key := "tokenizer.ggml.eos_token_ids", ())).ravel()  # Ollama's files have this
    if listed.size and (listed.dtype.kind not in "iu" or listed.min() < 0 or listed.max() >= count):
        raise ModelFileError(f"{key} must hold integers from 0 to {count - 1}")
    named = (token_id(metadata, role, count) for role in _ROLES)
    return {*listed.tolist(), *(token for token in named if token is not None)}
