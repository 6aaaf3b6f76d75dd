"""Writes a byte-level BPE tokenizer, its special tokens and its chat template as GGUF metadata."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strata_core.convert.checkpoint import read_json
from strata_core.text.splitting import SPLITTINGS
from strata_core.util.errors import file_error, quoted

if TYPE_CHECKING:
    import gguf

# Some added tokens are markup although their tokenizer does not call them special.
_MARKUP = re.compile(r"<\|.*\|>|<unused.*>|<pad>|<mask>", re.DOTALL)
_DIGIT_IN_COMPANY = re.compile(r".[0-9]|[0-9].")


def add_vocabulary(writer: "gguf.GGUFWriter", folder: Path, size: int) -> None:
    import gguf

    path = folder / "tokenizer.json"
    tokenizer = read_json(path)
    settings = read_json(folder / "tokenizer_config.json")
    _check_model(path, tokenizer)
    pre_tokenizer = _pre_tokenizer_name(path, tokenizer)

    entries = {id: (token, gguf.TokenType.NORMAL) for token, id in tokenizer["model"]["vocab"].items()}
    added = {int(id): token for id, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens", [])}
    for id, token in added.items():
        control = token.get("special") or _MARKUP.fullmatch(token["content"])
        entries[id] = token["content"], gguf.TokenType.CONTROL if control else gguf.TokenType.USER_DEFINED
    if not 0 <= min(entries) <= max(entries) < size:
        raise file_error(path, f"has ids from {min(entries)} to {max(entries)}, but the model has {size} tokens")
    rows = [entries.get(id) or (f"[PAD{id}]", gguf.TokenType.UNUSED) for id in range(size)]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([token for token, _ in rows])
    writer.add_token_types([int(kind) for _, kind in rows])
    writer.add_add_space_prefix(False)
    if isinstance(clean_spaces := settings.get("clean_up_tokenization_spaces"), bool):
        writer.add_bool("tokenizer.ggml.clean_spaces", clean_spaces)
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=size).add_to_gguf(writer, quiet=True)


def _check_model(path: Path, tokenizer: dict[str, Any]) -> None:
    model = tokenizer["model"]
    if model.get("type") != "BPE":
        raise file_error(path, f"is a tokenizer of type {quoted(model.get('type'))}; only BPE can be converted")
    for key in ("byte_fallback", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise file_error(path, f"sets {key!r}, which cannot be converted")
    if tokenizer.get("normalizer") not in (None, {"type": "NFC"}):
        raise file_error(path, f"has a normalizer that cannot be converted: {tokenizer['normalizer']!r:.300}")


def _pre_tokenizer_name(path: Path, tokenizer: dict[str, Any]) -> str:
    """Returns GGUF's name for the pre-tokenizer, since a GGUF file stores only a name and not the rules."""
    splitter = tokenizer.get("pre_tokenizer") or {}
    *steps, last = splitter.get("pretokenizers", [splitter])
    if last.get("type") == "ByteLevel" and not last.get("add_prefix_space"):
        match steps, last.get("use_regex", True):
            case [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}], False:
                if (pattern,) == SPLITTINGS["qwen2"].patterns:
                    return "qwen2"
            case [{"type": "Digits", "individual_digits": True}], True:
                return "refact"
            # Granite leaves that step out, but no token joins a digit to anything, and llama.cpp gives it this name.
            case [], True if not any(map(_DIGIT_IN_COMPANY.search, tokenizer["model"]["vocab"])):
                return "refact"
    raise file_error(path, f"has a pre-tokenizer that cannot be converted: {splitter!r:.300}")
