"""IBM's Granite mixtures of experts: Llama's block, with a constant factor at four places."""

from strata_core import nn
from strata_core.models.base import Model
from strata_core.nn import Step, Tensor, Weights


def _factor(weights: Weights, key: str) -> float:
    return weights.file.number("{arch}." + key, 0.0) or 1.0


class GraniteMoeLayer:
    def __init__(self, weights: Weights, config: nn.AttentionConfig, rope: nn.RoPE) -> None:
        self.attention_norm = nn.RMSNorm(weights, "attn_norm")
        self.attention = nn.Attention(weights, config, rope)
        self.ffn_norm = nn.RMSNorm(weights, "ffn_norm")
        self.moe = nn.MoE(weights)
        self.residual_scale = _factor(weights, "residual_scale")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step) * self.residual_scale
        return x + self.moe(self.ffn_norm(x), step) * self.residual_scale


class GraniteMoe(Model):
    def __init__(self, weights: Weights) -> None:
        config = nn.AttentionConfig.read(weights)
        # The converter reorders the rows of q and k so that neighbouring elements rotate together.
        rope = nn.RoPE(weights.file, config.head_size, interleaved=True)
        self.embedding = nn.Embedding(weights, scale=_factor(weights, "embedding_scale"))
        self.layers = [GraniteMoeLayer(block, config, rope) for block in weights.blocks()]
        self.norm = nn.RMSNorm(weights, "output_norm", scale=1 / _factor(weights, "logit_scale"))
        self.head = nn.output_head(weights)
