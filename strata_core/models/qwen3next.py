"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's block, with DeltaNet's value heads stored in another order."""

import numpy as np
from numpy.typing import NDArray

from strata_core import nn, ops
from strata_core.models.base import Layer
from strata_core.models.qwen35moe import Qwen35Moe
from strata_core.nn import Tensor, Weights
from strata_core.ops.graph import graph_of


class GroupedDeltaNet(nn.DeltaNet):
    """A DeltaNet whose file has the value heads of each key head together, where the kernels take them in turn.

    The inputs' rows are reordered as they are loaded. The output's columns cannot be, since a quant's block may span
    two heads, so the activations are put back in the file's order.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        output, shape, width = self.output, (self._heads // self._key_heads, self._key_heads, self._size), self._inner

        def regrouped_output(x: Tensor) -> Tensor:
            grouped = graph_of(x).empty(x.rows, width)
            graph_of(x).emit(ops.Transpose(x, x.stride, grouped, x.rows, *shape))
            return output(grouped)

        self.output = regrouped_output

    def _projections(self, weights: Weights) -> tuple[nn.Linear, nn.Linear]:
        keys, size, inner, hidden = self._key_heads, self._size, self._inner, weights.hidden
        group = self._heads // keys
        if "ssm_in.weight" in weights:  # in early files: for each key head, its query, key, values and gates
            qkv = gate = weights.stored("ssm_in.weight", (self._channels + inner, hidden))
            heads = qkv.data.reshape(keys, 2 + 2 * group, size, -1).swapaxes(0, 1)
            queries_keys, values, gates = np.split(heads, [2, 2 + group])
        else:
            qkv = weights.stored("attn_qkv.weight", (self._channels, hidden))
            gate = weights.stored("attn_gate.weight", (inner, hidden))
            queries_keys = qkv.data[:-inner]
            values, gates = (
                rows.reshape(keys, group, size, -1).swapaxes(0, 1) for rows in (qkv.data[-inner:], gate.data)
            )
        beta_alpha = weights.stored("ssm_ba.weight", (2 * self._heads, hidden))  # for each key head, betas and alphas
        return (
            nn.Linear(weights.keep(qkv, queries_keys), weights.keep(qkv, values), weights.keep(gate, gates)),
            nn.Linear(weights.keep(beta_alpha, beta_alpha.data.reshape(keys, 2 * group, -1).swapaxes(0, 1))),
        )

    def _tiled(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        return values.reshape(self._key_heads, self._heads // self._key_heads, -1).swapaxes(0, 1).reshape(values.shape)


class Qwen3Next(Qwen35Moe):
    def delta_net(self, block: Weights) -> Layer:
        return GroupedDeltaNet(block)
