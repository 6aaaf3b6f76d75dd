"""Hooks into Transformers' loader as a quantizer, which may replace modules while the model has no weights yet.

Transformers' registry of expert implementations would not do: it replaces the arithmetic and still loads the weights.
"""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.quantizers.auto import AutoHfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from strata_core.torch.belonging import check_routers, check_structure, layer_of
from strata_core.torch.experts import TensorExperts
from strata_core.util.errors import ModelFileError
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile

_METHOD = "strata"


class CachedExperts(nn.Module):
    """The module that replaces one layer's experts. It has no weights, so the loader reads none for it."""

    experts: TensorExperts  # opened after the other weights are loaded, so that `auto` sees what is really left

    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.experts(self.layer, hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"layer={self.layer}"


@register_quantization_config(_METHOD)
@dataclass
class CachedExpertsConfig(QuantizationConfigMixin):
    """The quantizer's config. Transformers copies it and prints it as JSON, so it holds plain values."""

    quant_method: Any = _METHOD
    path: str = ""
    stored_as: dict[str, Any] | None = None  # the checkpoint's own quantisation


@register_quantizer(_METHOD)
class CachedExpertsQuantizer(HfQuantizer):
    quantization_config: CachedExpertsConfig

    def __init__(self, quantization_config: CachedExpertsConfig, **options: Any) -> None:
        super().__init__(quantization_config, pre_quantized=True)
        self._names: list[str] = []

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        # Transformers gives this method to the modules that follow its interface for experts.
        modules = {name: module for name, module in model.named_modules() if hasattr(module, "_apply_gate")}
        if not modules:
            raise ModelFileError(f"{type(model).__name__} has no experts that follow Transformers' interface for them")
        with ModelFile(self.quantization_config.path) as file:
            check_structure(file, find_experts(file), model, modules)
        self._names = list(modules)
        for name in modules:
            model.set_submodule(name, CachedExperts(layer_of(name)[0]))
        unread = {rf"(^|\.){re.escape(name.rpartition('.')[2])}\." for name in modules}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *unread}

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        """Has the FP8 quantizer dequantise an FP8 checkpoint's other weights. MXFP4 quantises only the experts."""
        stored_as = self.quantization_config.stored_as
        if stored_as and stored_as["quant_method"] == "fp8":
            own = AutoHfQuantizer.from_config(stored_as | {"dequantize": True})
            return own.update_weight_conversions(weight_conversions, model)
        return weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        with ModelFile(self.quantization_config.path) as file:
            check_routers(file, model, self._names)

    def is_serializable(self) -> bool:
        return False  # what was saved would have no experts

    @property
    def is_trainable(self) -> bool:
        return False
