"""OpenAI's gpt-oss: biases everywhere, a sink for each head, and a sliding window in every other layer."""

from strata_core import nn
from strata_core.models.base import Model
from strata_core.nn import Step, Tensor, Weights


class GptOssLayer:
    def __init__(self, weights: Weights, config: nn.AttentionConfig, rope: nn.RoPE) -> None:
        pattern = weights.file.integers("{arch}.attention.sliding_window_pattern", weights.layers)
        slides = pattern[weights.layer] if pattern else weights.layer % 2 == 0
        window = weights.file.integer("{arch}.attention.sliding_window") if slides else 0
        self.attention_norm = nn.RMSNorm(weights, "attn_norm")
        self.attention = nn.Attention(weights, config, rope, qkv_bias=True, output_bias=True, sinks=True, window=window)
        self.ffn_norm = nn.RMSNorm(weights, "post_attention_norm")
        self.moe = nn.MoE(weights, nn.Router(weights, bias=True))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step)
        return x + self.moe(self.ffn_norm(x), step)


class GptOss(Model):
    def __init__(self, weights: Weights) -> None:
        config = nn.AttentionConfig.read(weights)
        rope = nn.RoPE(weights.file, config.head_size)
        self.embedding = nn.Embedding(weights)
        self.layers = [GptOssLayer(block, config, rope) for block in weights.blocks()]
        self.norm = nn.RMSNorm(weights, "output_norm")
        self.head = nn.output_head(weights)
