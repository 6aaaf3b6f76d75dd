"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B."""

from strata_core.models.base import Transformer, main_layers
from strata_core.nn.attention import Attention
from strata_core.nn.moe import Mixture
from strata_core.nn.norm import PlainResidual
from strata_core.nn.rope import AttentionShape
from strata_core.nn.weights import DenseWeights
from strata_core.weights.gguf_file import ModelFile


def build(file: ModelFile) -> Transformer:
    weights, layers = DenseWeights(file), main_layers(file)
    attention = Attention(weights, layers, AttentionShape.read(file, interleaved_rotation=False, normalises_heads=True))
    return Transformer(weights, PlainResidual(weights, layers, "ffn_norm"), [attention], Mixture(weights, layers))
