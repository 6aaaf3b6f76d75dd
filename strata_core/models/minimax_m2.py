"""MiniMax-M2 and its point releases: sigmoid routing, and a QK-norm that spans all heads."""

import numpy as np

from strata_core import nn, ops
from strata_core.models.base import Model
from strata_core.nn import Step, Tensor, Weights
from strata_core.ops.graph import graph_of


class MiniMaxM2Attention(nn.Attention):
    def __init__(self, weights: Weights, config: nn.AttentionConfig, rope: nn.RoPE) -> None:
        super().__init__(weights, config, rope)
        widths = config.heads * config.head_size, config.kv_heads * config.head_size
        norms = [weights.floats(f"attn_{name}_norm.weight", width) for name, width in zip("qk", widths, strict=True)]
        project, norm_weights, epsilon = self.qkv, weights.constant(np.concatenate(norms)), weights.epsilon

        def normalised_qkv(x: Tensor) -> Tensor:
            qkv = project(x)
            graph_of(x).emit(ops.QkNorm(qkv, qkv.stride, norm_weights, epsilon, x.rows, *widths))
            return qkv

        self.qkv = normalised_qkv


class MiniMaxM2Layer:
    def __init__(self, weights: Weights, config: nn.AttentionConfig, rope: nn.RoPE) -> None:
        self.attention_norm = nn.RMSNorm(weights, "attn_norm")
        self.attention = MiniMaxM2Attention(weights, config, rope)
        self.ffn_norm = nn.RMSNorm(weights, "ffn_norm")
        self.moe = nn.MoE(weights, nn.SigmoidRouter(weights, normalises=True))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step)
        return x + self.moe(self.ffn_norm(x), step)


class MiniMaxM2(Model):
    def __init__(self, weights: Weights) -> None:
        config = nn.AttentionConfig.read(weights)
        rope = nn.RoPE(weights.file, config.head_size)
        self.embedding = nn.Embedding(weights)
        self.layers = [MiniMaxM2Layer(block, config, rope) for block in weights.blocks()]
        self.norm = nn.RMSNorm(weights, "output_norm")
        self.head = nn.output_head(weights)
