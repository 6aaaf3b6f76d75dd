"""Qwen3.5 and 3.6, such as 35B-A3B: gated DeltaNet in most layers, gated attention in the rest, a shared expert."""

from strata_core.models.base import Transformer, main_layers
from strata_core.nn.attention import Attention
from strata_core.nn.delta_net import DeltaNet, split_layers
from strata_core.nn.moe import Mixture
from strata_core.nn.norm import PlainResidual
from strata_core.nn.rope import AttentionShape
from strata_core.nn.weights import DenseWeights
from strata_core.weights.gguf_file import ModelFile


def build(file: ModelFile) -> Transformer:
    weights, layers = DenseWeights(file), main_layers(file)
    recurrent, attending = split_layers(file, layers)
    shape = AttentionShape.read(file, interleaved_rotation=False, normalises_heads=True)
    return Transformer(
        weights,
        PlainResidual(weights, layers, "post_attention_norm"),
        [DeltaNet(weights, recurrent, gates_by_sigmoid=False), Attention(weights, attending, shape, is_gated=True)],
        Mixture(weights, layers, is_shared=True),
    )
