"""Llama's architecture, which Mistral and SmolLM share. With experts in place of the MLP, it is Mixtral."""

from strata_core import nn
from strata_core.models.base import Model
from strata_core.nn import Step, Tensor, Weights


class LlamaLayer:
    def __init__(self, weights: Weights, config: nn.AttentionConfig, rope: nn.RoPE) -> None:
        file = weights.file
        self.attention_norm = nn.RMSNorm(weights, "attn_norm")
        has_biases = "attn_output.bias" in weights
        self.attention = nn.Attention(weights, config, rope, qkv_bias=has_biases, output_bias=has_biases)
        self.ffn_norm = nn.RMSNorm(weights, "ffn_norm")
        is_mixtral = file.integer("{arch}.expert_count", 0, minimum=0) > 0
        self.ffn = nn.MoE(weights) if is_mixtral else nn.MLP(weights, file.integer("{arch}.feed_forward_length"))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step)
        return x + self.ffn(self.ffn_norm(x), step)


class Llama(Model):
    def __init__(self, weights: Weights) -> None:
        file, config = weights.file, nn.AttentionConfig.read(weights)
        # Llama 3's files hold their RoPE scaling as a divisor for each frequency.
        is_scaled = "rope_freqs.weight" in weights
        divisors = weights.floats("rope_freqs.weight", config.head_size // 2) if is_scaled else None
        # The converter reorders the rows of q and k so that neighbouring elements rotate together.
        rope = nn.RoPE(file, config.head_size, interleaved=True, divisors=divisors)
        self.embedding = nn.Embedding(weights)
        self.layers = [LlamaLayer(block, config, rope) for block in weights.blocks()]
        self.norm = nn.RMSNorm(weights, "output_norm")
        self.head = nn.output_head(weights)
