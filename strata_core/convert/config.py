"""A checkpoint's config.json, with every value checked as it is read."""

from pathlib import Path
from typing import Any

from strata_core.convert.checkpoint import read_json
from strata_core.util.errors import ModelFileError, file_error, quoted

# Keys that would change the mathematics in a way that the GGUF file does not record, and their harmless values.
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "auto_map": ({},),
    "decoder_sparse_step": (1,),
    "hidden_act": ("silu",),
    "is_causal": (True,),
    "mlp_only_layers": ([],),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "rope_scaling": ({"rope_type": "default"},),
    "rope_type": ("default",),
    "shared_expert_intermediate_size": (0,),
    "shared_intermediate_size": (0,),
    "use_sliding_window": (False,),
}


class Config:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "config.json"
        self.values = {key: value for key, value in read_json(self.path).items() if value is not None}
        rope = self.values.get("rope_parameters", {})  # where Transformers 5 keeps the RoPE settings
        if not isinstance(rope, dict) or rope.keys() - {"rope_type", "rope_theta", "partial_rotary_factor"}:
            raise self.refusal("rope_parameters")
        self.values |= rope

    def refuse_unsupported_features(self) -> None:
        for key, plain in _PLAIN_VALUES.items():
            if key in self.values and self.values[key] not in plain:
                raise self.refusal(key)

    def integer(self, key: str, default: int | None = None) -> int:
        value: Any = self.values.get(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise file_error(self.path, f"needs a positive integer for {key!r}, not {quoted(value)}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self.values.get(key, default)
        if type(value) not in (int, float) or not 1e-37 < value < 1e38:  # it is stored as a float32
            raise file_error(self.path, f"needs a positive number for {key!r}, not {quoted(value)}")
        return float(value)

    def refusal(self, key: str) -> ModelFileError:
        return file_error(self.path, f"has {key!r} = {quoted(self.values.get(key))}, which cannot be converted")
