"""GLM-4.5, 4.5-Air, 4.6 and 4.7: a few dense layers, and then sigmoid routing with an ungated shared expert."""

from strata_core import nn
from strata_core.models.base import Model
from strata_core.nn import Step, Tensor, Weights


def _moe(weights: Weights) -> nn.MoE:
    shared_width = weights.file_experts.width * weights.file.integer("{arch}.expert_shared_count", minimum=0)
    shared = nn.SharedExpert(weights, shared_width, gated=False) if shared_width else None
    return nn.MoE(weights, nn.SigmoidRouter(weights, normalises=False), shared)


class Glm4MoeLayer:
    def __init__(self, weights: Weights, config: nn.AttentionConfig, rope: nn.RoPE) -> None:
        file, has_biases = weights.file, "attn_q.bias" in weights or "attn_qkv.bias" in weights
        self.attention_norm = nn.RMSNorm(weights, "attn_norm")
        self.attention = nn.Attention(
            weights, config, rope, qk_norm="attn_q_norm.weight" in weights, qkv_bias=has_biases
        )
        self.ffn_norm = nn.RMSNorm(weights, "post_attention_norm")
        is_dense = weights.layer < file.integer("{arch}.leading_dense_block_count", 0, minimum=0)
        self.ffn = nn.MLP(weights, file.integer("{arch}.feed_forward_length")) if is_dense else _moe(weights)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step)
        return x + self.ffn(self.ffn_norm(x), step)


class Glm4Moe(Model):
    def __init__(self, weights: Weights) -> None:
        config = nn.AttentionConfig.read(weights)
        rope = nn.RoPE(weights.file, config.head_size)
        self.embedding = nn.Embedding(weights)
        self.layers = [Glm4MoeLayer(block, config, rope) for block in weights.blocks()]
        self.norm = nn.RMSNorm(weights, "output_norm")
        self.head = nn.output_head(weights)
