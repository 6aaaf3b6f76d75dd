"""Multi-token prediction (MTP): the input of every head, and the whole head of a model with several streams."""

from typing import Protocol

import numpy as np

from strata_core import ops
from strata_core.nn.hyper_connections import HyperConnection
from strata_core.nn.linear import Linear
from strata_core.nn.mixed_streams import MixedStreams
from strata_core.nn.step import Step
from strata_core.nn.weights import Weights
from strata_core.ops.tensor import NULL, Tensor


class MtpInput:
    """Projects each token's embedding, with the model's last streams for the token before it, to the head's streams."""

    def __init__(self, weights: Weights) -> None:
        self._count, hidden = weights.file.integer("{arch}.hyper_connection.count", 1), weights.hidden
        self.width = self._count * hidden  # of a token's streams
        self.projection = Linear(weights.matrix("nextn.eh_proj", hidden, 2 * hidden))
        self._embedding_norm, self._epsilon = weights.vector("nextn.enorm.weight", hidden), weights.epsilon
        is_shared = weights.stored("nextn.hnorm.weight").shape == (hidden,)  # by all the streams
        state_norm = weights.floats("nextn.hnorm.weight", hidden if is_shared else self.width)
        self._state_norm = weights.constant(np.resize(state_norm, self.width))

    def __call__(self, embedded: Tensor, streams: Tensor, before: Tensor, step: Step) -> Tensor:
        """`before` has the streams of the token before the first. For a single token, `streams` may be NULL."""
        hyper = ops.HyperState(step.tokens, self._count, embedded.width)
        paired, norms = (
            step.graph.empty(step.tokens * self._count, 2 * hyper.hidden),
            (self._embedding_norm, self._state_norm),
        )
        step.graph.emit(ops.MtpNorms(hyper, embedded, streams, before, step.batch, *norms, self._epsilon, paired))
        return self.projection(paired).view(step.tokens, self._count, hyper.hidden)


class MtpLayer(Protocol):
    def __call__(self, x: Tensor, step: Step) -> Tensor: ...

    def store_kv(self, x: Tensor, step: Step) -> None:
        """Runs enough of the layer to put these tokens in its KV cache."""


class MultiStreamMtp:
    """One more layer, which predicts the token after the next from the model's streams and the next one's embedding."""

    def __init__(self, weights: Weights, layer: MtpLayer, output_hc: HyperConnection | MixedStreams) -> None:
        self.input, self.layer, self.output_hc = MtpInput(weights), layer, output_hc

    def follow(self, embedded: Tensor, streams: Tensor, step: Step) -> None:
        """Fills the head's KV cache for the tokens that the model has just read."""
        last = step.cache.state(self, 1, self.input.width)  # the model's streams for the sequence's last token
        x = self.input(embedded, streams, last, step)
        step.store_last_rows(streams, last)
        if step.is_prefill:  # the expert cache schedules a prefill through every layer
            self.layer(x, step)
        else:
            self.layer.store_kv(x, step)

    def draft(self, embedded: Tensor, step: Step, is_first: bool) -> Tensor:
        drafted = step.cache.state((self, "drafted"), 1, self.input.width)  # the head's own streams
        before = step.cache.state(self, 1, self.input.width) if is_first else drafted
        x = self.layer(self.input(embedded, NULL, before, step), step)
        hidden, _ = self.output_hc.read(x)
        step.store_last_rows(x, drafted)
        return hidden
