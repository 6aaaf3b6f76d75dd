"""IBM's Granite mixtures of experts: Llama's block, with a constant factor at four places."""

from strata_core.models.base import Transformer, main_layers
from strata_core.nn.attention import Attention
from strata_core.nn.moe import Mixture
from strata_core.nn.norm import PlainResidual
from strata_core.nn.rope import AttentionShape
from strata_core.nn.weights import DenseWeights
from strata_core.weights.gguf_file import ModelFile


def build(file: ModelFile) -> Transformer:
    def factor(key: str) -> float:
        return file.number("{arch}." + key, 0.0) or 1.0

    weights, layers, scale = DenseWeights(file), main_layers(file), file.number("{arch}.attention.scale", 0.0)
    # The converter reorders the rows of q and k so that neighbouring elements turn together.
    shape = AttentionShape.read(file, interleaved_rotation=True, normalises_heads=False, scale=scale)
    return Transformer(
        weights,
        PlainResidual(weights, layers, "ffn_norm", factor("residual_scale"), 1 / factor("logit_scale")),
        [Attention(weights, layers, shape)],
        Mixture(weights, layers),
        embedding_scale=factor("embedding_scale"),
    )
