"""Qwen3.5 and 3.6, such as 35B-A3B: gated DeltaNet in most layers, gated attention in the rest, a shared expert."""

from strata_core import nn
from strata_core.models.base import Layer, Model
from strata_core.models.qwen35_mtp import Qwen35Mtp
from strata_core.nn import Step, Tensor, Weights


class Qwen35MoeLayer:
    def __init__(self, weights: Weights, attention: Layer) -> None:
        self.attention_norm = nn.RMSNorm(weights, "attn_norm")
        self.attention = attention
        self.ffn_norm = nn.RMSNorm(weights, "post_attention_norm")
        self.moe = nn.MoE(weights, shared=nn.SharedExpert(weights))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step)
        return x + self.moe(self.ffn_norm(x), step)


class Qwen35Moe(Model):
    mtp: Qwen35Mtp | None

    def __init__(self, weights: Weights, with_mtp: bool = False) -> None:
        config, recurrent = nn.AttentionConfig.read(weights), nn.recurrent_layers(weights)
        rope = nn.RoPE(weights.file, config.head_size)

        def attention(block: Weights) -> Layer:
            if block.layer in recurrent:
                return nn.DeltaNet(block)
            return nn.Attention(block, config, rope, qk_norm=True, gated=True)

        self.embedding = nn.Embedding(weights)
        self.layers = [Qwen35MoeLayer(block, attention(block)) for block in weights.blocks()]
        self.norm = nn.RMSNorm(weights, "output_norm")
        self.head = nn.output_head(weights)
        following = weights.block(weights.layers)
        self.mtp = Qwen35Mtp(following, Qwen35MoeLayer(following, attention(following))) if with_mtp else None

    def __call__(self, step: Step) -> Tensor:
        x = embedded = self.embedding(step)
        for layer in self.layers:
            x = layer(x, step)
        hidden = self.norm(x)
        if self.mtp:
            self.mtp.follow(embedded, hidden, step)
        return hidden
