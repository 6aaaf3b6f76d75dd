"""The architectures that can be loaded."""

from collections.abc import Callable

from strata_core.models import gpt_oss, granitemoe, qwen3moe, qwen4exp, qwen35moe
from strata_core.models.base import Transformer, main_layers
from strata_core.util.errors import InputError, file_error
from strata_core.weights.gguf_file import ModelFile

ARCHITECTURES: dict[str, Callable[[ModelFile], Transformer]] = {
    "gpt-oss": gpt_oss.build,
    "granitemoe": granitemoe.build,
    "qwen35moe": qwen35moe.build,
    "qwen3moe": qwen3moe.build,
    "qwen4exp": qwen4exp.build,
}


def read_network(file: ModelFile, draft: str = "off") -> Transformer:
    """Checks the whole file, and touches no device."""
    if file.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise file_error(file.path, f"has the architecture {file.architecture!r}; those supported are {known}")
    if draft != "mtp":
        return ARCHITECTURES[file.architecture](file)
    if file.architecture != "qwen4exp":
        raise InputError(f"draft mtp is for qwen4exp models, and this is {file.architecture}: try lookup")
    if f"blk.{len(main_layers(file))}.nextn.eh_proj.weight" not in file.tensors:
        raise file_error(file.path, "has no MTP head to draft with: try lookup")
    return qwen4exp.build(file, drafts=True)
