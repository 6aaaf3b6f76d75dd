"""The dense Qwen3.5 and 3.6: gated DeltaNet in most layers, gated attention in the rest, and an MTP head."""

from strata_core import nn
from strata_core.models.base import Layer, Model
from strata_core.nn import Step, Tensor, Weights
from strata_core.nn.norm import require_width
from strata_core.ops import ACTIVATION_BLOCK
from strata_core.ops.tensor import NULL


class Qwen35Layer:
    def __init__(self, weights: Weights, attention: Layer, ffn: Layer) -> None:
        self.attention_norm = nn.RMSNorm(weights, "attn_norm")
        self.attention = attention
        self.ffn_norm = nn.RMSNorm(weights, "post_attention_norm")
        self.ffn = ffn

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step)
        return x + self.ffn(self.ffn_norm(x), step)


class Qwen35Mtp:
    """One more layer, which predicts the token after the next from the model's output and the next one's embedding."""

    def __init__(self, weights: Weights, layer: Qwen35Layer) -> None:
        require_width(weights, ACTIVATION_BLOCK)  # or a norm's rows would be padded
        self.input, self.layer, self._width = nn.MtpInput(weights), layer, weights.hidden
        self.norm = nn.RMSNorm(weights, "nextn.shared_head_norm")

    def follow(self, embedded: Tensor, hidden: Tensor, step: Step) -> None:
        """Fills the head's KV cache for the tokens that the model has just read."""
        last = step.cache.state(self, 1, self._width)  # the model's output for the sequence's last token
        x = self.input(embedded, hidden, last, step)
        step.store_last_rows(hidden, last)
        if step.is_prefill and isinstance(self.layer.ffn, nn.MoE):  # the cache schedules a prefill through every layer
            self.layer(x, step)
        else:
            self.layer.attention(self.layer.attention_norm(x), step)

    def draft(self, embedded: Tensor, step: Step, is_first: bool) -> Tensor:
        drafted = step.cache.state((self, "drafted"), 1, self._width)  # the head's own output
        before = step.cache.state(self, 1, self._width) if is_first else drafted
        hidden = self.norm(self.layer(self.input(embedded, NULL, before, step), step))
        step.store_last_rows(hidden, drafted)
        return hidden


class Qwen35(Model):
    mtp: Qwen35Mtp | None

    def __init__(self, weights: Weights, with_mtp: bool = False) -> None:
        config, recurrent = nn.AttentionConfig.read(weights), nn.recurrent_layers(weights)
        rope = nn.RoPE(weights.file, config.head_size)

        def layer(block: Weights) -> Qwen35Layer:
            if block.layer in recurrent:
                return Qwen35Layer(block, self.delta_net(block), self.ffn(block))
            return Qwen35Layer(block, nn.Attention(block, config, rope, qk_norm=True, gated=True), self.ffn(block))

        self.embedding = nn.Embedding(weights)
        self.layers = [layer(block) for block in weights.blocks()]
        self.norm = nn.RMSNorm(weights, "output_norm")
        self.head = nn.output_head(weights)
        following = weights.block(weights.layers)
        self.mtp = Qwen35Mtp(following, layer(following)) if with_mtp else None

    def delta_net(self, block: Weights) -> Layer:
        return nn.DeltaNet(block)

    def ffn(self, block: Weights) -> Layer:
        return nn.MLP(block, block.file.integer("{arch}.feed_forward_length"))

    def __call__(self, step: Step) -> Tensor:
        x = embedded = self.embedding(step)
        for layer in self.layers:
            x = layer(x, step)
        hidden = self.norm(x)
        if self.mtp:
            self.mtp.follow(embedded, hidden, step)
        return hidden
