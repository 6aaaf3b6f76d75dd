"""Writes a checkpoint's name, licence and lineage, from its model card, as GGUF metadata."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from strata_core.util.errors import file_error

if TYPE_CHECKING:
    import gguf

_MAX_VALUES = 1 << 17  # YAML's aliases let a few lines stand for billions


def _values(tree: object) -> Iterator[object]:
    yield tree
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _values(branch)


def add_description(writer: "gguf.GGUFWriter", folder: Path, name: str, experts: int) -> None:
    import gguf

    card = folder / "README.md"
    try:
        values = sum(1 for _ in islice(_values(gguf.Metadata.load_model_card(folder)), _MAX_VALUES))
    except Exception as error:  # of the file, its encoding or its YAML
        raise file_error(card, f"cannot be read as a model card, so fix or remove it: {error!r:.200}") from None
    if values == _MAX_VALUES:
        raise file_error(card, f"is not a model card: it has {_MAX_VALUES:,} values or more")

    counts = writer.get_total_parameter_count()
    description = gguf.Metadata.load(None, folder, name, counts[0])
    description.size_label = gguf.size_label(*counts[:3], experts)
    description.finetune = None  # guessed from the folder's name, which for a download is a hash
    description.set_gguf_meta_model(writer)
