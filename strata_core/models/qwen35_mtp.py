"""The MTP head that the dense and the MoE models of Qwen3.5 and 3.6 share."""

from typing import Protocol

from strata_core import nn
from strata_core.models.base import Layer
from strata_core.nn import Step, Tensor, Weights
from strata_core.nn.norm import require_width
from strata_core.ops import ACTIVATION_BLOCK
from strata_core.ops.tensor import NULL


class AttentionLayer(Layer, Protocol):
    attention_norm: nn.RMSNorm
    attention: Layer


class Qwen35Mtp:
    """One more layer, which predicts the token after the next from the model's output and the next one's embedding."""

    def __init__(self, weights: Weights, layer: AttentionLayer) -> None:
        require_width(weights, ACTIVATION_BLOCK)  # or a norm's rows would be padded
        self.input, self.layer, self._width = nn.MtpInput(weights), layer, weights.hidden
        self.norm = nn.RMSNorm(weights, "nextn.shared_head_norm")
        self._has_experts = weights.layer in weights.routers

    def follow(self, embedded: Tensor, hidden: Tensor, step: Step) -> None:
        """Fills the head's KV cache for the tokens that the model has just read."""
        last = step.cache.state(self, 1, self._width)  # the model's output for the sequence's last token
        x = self.input(embedded, hidden, last, step)
        step.graph.gather(hidden, step.last_row, out=last)
        if step.is_prefill and self._has_experts:  # the expert cache schedules a prefill through every layer
            self.layer(x, step)
        else:
            self.layer.attention(self.layer.attention_norm(x), step)

    def draft(self, embedded: Tensor, step: Step, is_first: bool) -> Tensor:
        drafted = step.cache.state((self, "drafted"), 1, self._width)  # the head's own output
        before = step.cache.state(self, 1, self._width) if is_first else drafted
        hidden = self.norm(self.layer(self.input(embedded, NULL, before, step), step))
        step.graph.gather(hidden, step.last_row, out=drafted)
        return hidden
