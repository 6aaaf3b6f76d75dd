"""Gated DeltaNet: linear attention whose recurrent state is one matrix for each head."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.nn.linear import Linear
from strata_core.nn.step import Step
from strata_core.nn.weights import Weights
from strata_core.ops.tensor import Tensor
from strata_core.util.errors import file_error


def recurrent_layers(weights: Weights) -> set[int]:
    """Returns a hybrid model's layers of DeltaNet. The others have attention."""
    file = weights.file
    flags = file.integers("{arch}.attention.recurrent_layers", file.integer("{arch}.block_count"))
    interval = file.integer("{arch}.full_attention_interval", 4)
    return {layer for layer in range(weights.layers) if (flags[layer] if flags else (layer + 1) % interval)}


class DeltaNet:
    """A DeltaNet layer, whose output is gated by the silu of a projection, or with `sigmoid_gate` by its sigmoid."""

    def __init__(self, weights: Weights, sigmoid_gate: bool = False) -> None:
        file, self._epsilon, self._sigmoid_gate = weights.file, weights.epsilon, sigmoid_gate
        self._taps, self._size, self._key_heads, self._heads, self._inner = taps, size, key_heads, heads, inner = [
            file.integer("{arch}.ssm." + key)
            for key in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
        ]
        is_even = inner == heads * size and heads % key_heads == 0
        if not is_even or size % 32 or size > ops.MAX_DELTA_SIZE or taps - 1 > ops.MAX_REACH:
            sizes = f"{key_heads} keys of {size}, {heads} values of {inner / heads:g}, and {taps} taps"
            raise file_error(file.path, f"has a DeltaNet with {sizes}, which is not supported")
        self._channels = 2 * key_heads * size + inner  # queries, keys and values

        self.qkv_gate, self.beta_alpha = self._projections(weights)
        conv = weights.floats("ssm_conv1d.weight", self._channels, taps)
        self._conv = weights.constant(np.vstack([conv[:-inner], self._tiled(conv[-inner:])]).T)
        self._rates, self._biases = (
            weights.constant(self._tiled(weights.floats(name, heads))) for name in ("ssm_a", "ssm_dt.bias")
        )
        self._norm = weights.vector("ssm_norm.weight", size)
        self.output: Callable[[Tensor], Tensor] = Linear(weights.matrix("ssm_out", weights.hidden, inner))

    def _projections(self, weights: Weights) -> tuple[Linear, Linear]:
        """Returns the projection to queries, keys, values and gates, and the one to beta and alpha."""

        def projection(merged: str, **rows: int) -> Linear:
            return Linear(*map(weights.keep, weights.side_by_side(merged, rows, weights.hidden)))

        return (
            projection("attn_qkv_gate", attn_qkv=self._channels, attn_gate=self._inner),
            projection("ssm_beta_alpha", ssm_beta=self._heads, ssm_alpha=self._heads),
        )

    def _tiled(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Puts the file's value heads, along the first axis, in the kernels' order: head h has key head h % keys."""
        return values

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        graph, tokens, size, channels = step.graph, step.tokens, self._size, self._channels
        beta_alpha, projected = self.beta_alpha(x), self.qkv_gate(x)
        qkv, gates = graph.empty(tokens, channels), projected.columns(channels)
        graph.emit(
            ops.CausalConv(
                projected,
                projected.stride,
                self._conv,
                self._taps,
                dilation=1,
                history=step.cache.state((self, "conv"), self._taps - 1, channels),
                batch=step.batch,
                out=qkv,
                tokens=tokens,
                width=channels,
                head_size=size,
                unit_heads=2 * self._key_heads,
            )
        )
        rule = ops.DeltaRule(
            qkv,
            beta_alpha,
            self._rates,
            self._biases,
            state=step.cache.state(self, self._heads, size, size),
            batch=step.batch,
            gates=gates,
            gate_stride=gates.stride,
            norm_weight=self._norm,
            epsilon=self._epsilon,
            by_sigmoid=self._sigmoid_gate,
            out=graph.output(tokens, self._inner),
            tokens=tokens,
            key_heads=self._key_heads,
            heads=self._heads,
            size=size,
        )
        if graph.bfloat_tiles:
            run_bytes = self._key_heads * ops.DELTA_KEY_BYTES + self._heads * ops.DELTA_HEAD_BYTES
            scratch = graph.empty(-(-tokens.limit // ops.DELTA_RUN), run_bytes, type=np.uint8)
            graph.emit(ops.ChunkedDeltaRule(rule, scratch, graph.empty(tokens, self._inner)))
        else:
            graph.emit(rule)
        return self.output(rule.out.values)
