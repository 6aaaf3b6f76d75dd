"""The sizes of a model's attention, and how its positions turn."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.util.errors import file_error, quoted
from strata_core.weights.gguf_file import ModelFile


@dataclass(frozen=True)
class AttentionShape:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    epsilon: float
    interleaved_rotation: bool
    normalises_heads: bool
    frequencies: NDArray[np.float64]  # in radians a position, for each pair that turns
    magnitude: float  # of the rotation

    @property
    def rotated(self) -> int:
        return 2 * len(self.frequencies)

    @classmethod
    def read(
        cls, file: ModelFile, *, interleaved_rotation: bool, normalises_heads: bool, scale: float = 0.0
    ) -> "AttentionShape":
        """A `scale` of 0 means the usual one."""
        hidden, heads = file.integer("{arch}.embedding_length"), file.integer("{arch}.attention.head_count")
        kv_heads = file.integer("{arch}.attention.head_count_kv", heads)
        size = file.integer("{arch}.attention.key_length", hidden // heads)
        if heads % kv_heads or size % 8 or not 0 < size <= ops.MAX_HEAD_SIZE:
            raise file_error(file.path, f"has {heads} heads of size {size} on {kv_heads}, which is not supported")
        if (value := file.integer("{arch}.attention.value_length", size)) != size:
            raise file_error(file.path, f"has an attention.value_length of {value} for heads of {size}: not supported")
        if (rotated := file.integer("{arch}.rope.dimension_count", size)) > size or rotated % 2:
            raise file_error(file.path, f"has a rope.dimension_count of {rotated} for heads of {size}: not supported")
        epsilon = file.number("{arch}.attention.layer_norm_rms_epsilon")
        if epsilon < 0:
            raise file_error(file.path, f"has a negative epsilon for its norms, {epsilon}")
        options = scale or size**-0.5, epsilon, interleaved_rotation, normalises_heads
        return cls(hidden, heads, kv_heads, size, *options, *_rotation(file, rotated))


def _rotation(file: ModelFile, size: int) -> tuple[NDArray[np.float64], float]:
    base, older_factor = file.number("{arch}.rope.freq_base", 1e4), file.number("{arch}.rope.scale_linear", 1.0)
    factor = file.number("{arch}.rope.scaling.factor", older_factor) or 1.0
    for key, neutral in ("attn_factor", 1.0), ("yarn_attn_factor", None), ("yarn_log_multiplier", None):
        if (gain := file.number("{arch}.rope.scaling." + key, neutral)) != neutral:
            raise file_error(file.path, f"has a rope.scaling.{key} of {gain:g}, which is not supported")
    scaling = file.text("{arch}.rope.scaling.type", "linear")
    if base <= 1 or factor < 0 or scaling not in ("none", "linear", "yarn"):
        raise file_error(file.path, f"has rotary base {base} and scaling {quoted(scaling)} by {factor}: not supported")
    frequencies = base ** (-np.arange(0, size, 2) / size)
    if scaling != "yarn":
        return frequencies / (factor if scaling == "linear" else 1), 1.0
    # YaRN stretches the pairs that turn less than once in the trained context, and keeps those that turn often.
    trained = file.integer("{arch}.rope.scaling.original_context_length")
    limits = [
        file.number("{arch}.rope.scaling.yarn_beta_" + end, usual) for end, usual in (("fast", 32.0), ("slow", 1.0))
    ]
    if min(limits) <= 0:
        raise file_error(file.path, f"has YaRN's betas at {limits}, and they must be above 0")
    fast, slow = (size * math.log(trained / (turns * math.tau)) / (2 * math.log(base)) for turns in limits)
    if file.metadata.get(f"{file.architecture}.rope.scaling.yarn_truncate", file.architecture != "gpt-oss") is True:
        fast, slow = math.floor(fast), math.ceil(slow)
    first, last = max(fast, 0), min(slow, size - 1)
    stretched = np.clip((np.arange(size // 2) - first) / max(last - first, 1e-3), 0, 1)
    return frequencies * (1 - stretched + stretched / factor), 1 + 0.1 * math.log(max(factor, 1))
