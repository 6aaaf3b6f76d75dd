"""The dense Qwen3 models, from 0.6B to 32B."""

from strata_core import nn
from strata_core.models.base import Model
from strata_core.nn import Step, Tensor, Weights


class Qwen3Layer:
    def __init__(self, weights: Weights, config: nn.AttentionConfig, rope: nn.RoPE) -> None:
        self.attention_norm = nn.RMSNorm(weights, "attn_norm")
        self.attention = nn.Attention(weights, config, rope, qk_norm=True)
        self.ffn_norm = nn.RMSNorm(weights, "ffn_norm")
        self.mlp = nn.MLP(weights, weights.file.integer("{arch}.feed_forward_length"))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step)
        return x + self.mlp(self.ffn_norm(x), step)


class Qwen3(Model):
    def __init__(self, weights: Weights) -> None:
        config = nn.AttentionConfig.read(weights)
        rope = nn.RoPE(weights.file, config.head_size)
        self.embedding = nn.Embedding(weights)
        self.layers = [Qwen3Layer(block, config, rope) for block in weights.blocks()]
        self.norm = nn.RMSNorm(weights, "output_norm")
        self.head = nn.output_head(weights)
