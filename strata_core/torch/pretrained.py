"""A Transformers model whose routed experts come from a GGUF file, through the cache."""

import copy
import os
from typing import Any

import torch.distributed as dist

from strata_core.api.experts import open_experts
from strata_core.engine.request import parse_request
from strata_core.experts.profiles.history import PathName
from strata_core.experts.profiles.ranking import read_ranking
from strata_core.runtime.registry import choose_device
from strata_core.torch.distributed import checked_group, split_experts
from strata_core.torch.experts import TensorExperts
from strata_core.util.errors import InputError, ModelFileError, StrataError, quoted
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile

# Those of Transformers' options that say where a checkpoint is, and so where its config is.
_FINDING = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_NOT_ALLOWED = ("distributed_config", "gguf_file", "output_loading_info", "quantization_config", "tp_plan")


def from_pretrained(
    checkpoint: str | os.PathLike[str],
    path: str | os.PathLike[str],
    backend: str = "auto",
    expert_cache: str | int = "auto",
    *,
    device: int | None = None,
    prefill: str | int = "auto",
    ssd_streaming: bool | None = None,
    host_cache: str | int = "auto",
    warm_from: PathName | None = None,
    expert_profile: PathName | None = None,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Any:
    """Loads a causal language model from `checkpoint`, a folder or a Hugging Face id, but its experts from `path`.

    The checkpoint's expert tensors are never read. The arguments before `group` are those of `open_experts`.
    With `group`, its ranks divide the experts as in `split_experts`. `options` go to Transformers' `from_pretrained`.
    The model's `strata_experts` has the cache's `stats` and `close()`.
    """
    # These come first, because a checkpoint may take hours to download.
    if not isinstance(checkpoint, str | os.PathLike):
        raise InputError(f"a checkpoint is named by its folder or its Hugging Face id, not by {quoted(checkpoint)}")
    if refused := [name for name in _NOT_ALLOWED if name in options]:
        raise InputError(f"Transformers' option {refused[0]} cannot be used with cached experts")
    if group is not None:
        checked_group(group)
    parse_request(expert_cache, prefill, ssd_streaming, host_cache)
    choose_device(backend, device)
    with ModelFile(path) as file:
        path = file.path
        if warm_from is not None:
            read_ranking(warm_from, find_experts(file))

    from strata_core.torch.quantizer import CachedExperts  # Transformers takes seconds to import

    model = _load_without_experts(os.fspath(checkpoint), os.fspath(path), options)
    cache: dict[str, Any] = {"device": device, "prefill": prefill, "ssd_streaming": ssd_streaming}
    cache |= {"host_cache": host_cache, "warm_from": warm_from, "expert_profile": expert_profile}
    if group is None:
        model.strata_experts = TensorExperts(open_experts(path, backend, expert_cache, **cache))
    else:
        model.strata_experts = split_experts(path, backend, expert_cache, group=group, **cache)
    for module in model.modules():
        if isinstance(module, CachedExperts):
            module.experts = model.strata_experts
    return model


def _load_without_experts(checkpoint: str, path: str, options: dict[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    from strata_core.torch.quantizer import CachedExpertsConfig

    options = {"trust_remote_code": False} | options  # left unsaid, Transformers would stop to ask
    try:
        finding = {name: options[name] for name in (*_FINDING, "trust_remote_code") if name in options}
        config = copy.deepcopy(options.pop("config", None)) or AutoConfig.from_pretrained(checkpoint, **finding)
        ours = CachedExpertsConfig(path=path, stored_as=_take_quantisation(checkpoint, config))
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint, config=config, quantization_config=ours, output_loading_info=True, **options
        )
    except StrataError:
        raise
    except Exception as error:  # Transformers and the libraries under it share no base class
        problem = " ".join(str(error).split()) or type(error).__name__
        raise ModelFileError(f"Transformers cannot load {checkpoint!r}: {problem:.300}") from error
    model, report = loaded
    if report["missing_keys"]:  # which Transformers has filled with random numbers
        raise ModelFileError(f"{checkpoint!r} has no tensor {min(report['missing_keys'])!r}")
    return model


def _take_quantisation(checkpoint: str, config: Any) -> dict[str, Any] | None:
    """Pops the checkpoint's quantisation config: a model has one quantizer, and that one would load the experts."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config(decoder=True))]
    stored_as = dict(found[0] or found[1] or {})
    if stored_as and (method := stored_as.get("quant_method")) not in ("fp8", "mxfp4"):
        raise ModelFileError(f"{checkpoint!r} is quantised as {method!r}; use one in floats, FP8 or MXFP4")
    return stored_as or None
