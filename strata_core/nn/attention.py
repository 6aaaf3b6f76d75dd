"""Grouped-query attention with rotary positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from strata_core import ops
from strata_core.nn.indexer import Indexer
from strata_core.nn.rope import AttentionShape
from strata_core.nn.step import Batch, Block, Mixer
from strata_core.nn.weights import DenseWeights, Weight, address_of
from strata_core.runtime.backend import Backend
from strata_core.util.errors import InputError

_TOKENS_AT_ONCE = 32  # bounds the splits' scratch, which takes about 1 MiB a token
_POSITIONS_AT_ONCE = 4096  # bounds the host's memory while it works out the rotations in float64


@dataclass
class _Layer:
    qkv: list[Weight]
    output: Weight
    gates: Weight | None = None
    query_norm: Weight | None = None
    key_norm: Weight | None = None
    qkv_biases: Weight | None = None
    output_biases: Weight | None = None
    sinks: Weight | None = None


class Attention(Mixer):
    def __init__(
        self,
        weights: DenseWeights,
        layers: Sequence[int],
        shape: AttentionShape,
        *,
        is_gated: bool = False,
        has_biases_and_sinks: bool = False,
        windows: Mapping[int, int] | None = None,
        is_sparse: bool = False,
    ) -> None:
        """`windows` gives, for some layers, how many positions a token sees."""
        self.layers, self._shape, self._windows = layers, shape, windows or {}
        self._weights = {n: self._read(weights, f"blk.{n}.attn", is_gated, has_biases_and_sinks) for n in layers}
        self._indexer = Indexer(weights, layers, shape) if is_sparse else None
        self._is_gated, self._has_scales = is_gated, False

    def _read(self, weights: DenseWeights, prefix: str, is_gated: bool, has_biases_and_sinks: bool) -> _Layer:
        shape, size = self._shape, self._shape.head_size
        rows = {"q": (1 + is_gated) * shape.heads * size, "k": shape.kv_heads * size, "v": shape.kv_heads * size}
        query, *others = weights.side_by_side(
            f"{prefix}_qkv.weight", {f"{prefix}_{name}.weight": count for name, count in rows.items()}, shape.hidden
        )
        # Each head's queries are followed by its gates, which become a matrix of their own.
        halves = query.data.reshape(shape.heads, 2, size, -1).swapaxes(0, 1) if is_gated else [None]
        queries, *gates = (weights.keep(query, half) for half in halves)
        output = weights.matrix(f"{prefix}_output.weight", shape.hidden, shape.heads * size)
        layer = _Layer([queries, *map(weights.keep, others)], output, *gates)
        if shape.normalises_heads:
            layer.query_norm, layer.key_norm = (weights.vector(f"{prefix}_{name}_norm.weight", size) for name in "qk")
        if has_biases_and_sinks:
            rows = {"qkv": sum(rows.values())} if f"{prefix}_qkv.bias" in weights.file.tensors else rows
            biases = [weights.floats(f"{prefix}_{name}.bias", count) for name, count in rows.items()]
            layer.qkv_biases = weights.keep_floats(np.concatenate(biases))
            layer.output_biases = weights.vector(f"{prefix}_output.bias", shape.hidden)
            layer.sinks = weights.vector(f"{prefix}_sinks.weight", shape.heads)
        return layer

    def store_as(self, kv: str) -> None:
        self._has_scales, size = kv == "int8", self._shape.head_size
        if self._has_scales and size % ops.ACTIVATION_BLOCK:
            raise InputError(
                f"kv int8 needs heads of a multiple of {ops.ACTIVATION_BLOCK}, and this model's are {size}"
            )

    def _take_memory(self, context: int) -> ops.KvCache:
        shape, purpose = self._shape, f"keys and values for {context:,} tokens"
        count = shape.kv_heads * context * shape.head_size
        nbytes, scale_bytes = (count, 2 * count // ops.ACTIVATION_BLOCK) if self._has_scales else (2 * count, 0)
        keys = self._backend.memory.allocate(2 * (nbytes + scale_bytes), purpose)
        scales = (keys + 2 * nbytes, keys + 2 * nbytes + scale_bytes) if scale_bytes else (0, 0)
        stored = ops.KvTensor(keys, scales[0]), ops.KvTensor(keys + nbytes, scales[1])
        return ops.KvCache(*stored, shape.kv_heads, shape.head_size, context)

    def allocate(self, backend: Backend, context: int) -> None:
        super().allocate(backend, context)
        memory, shape, size = backend.memory, self._shape, self._shape.head_size
        self._has_tiles = backend.has_tiles and size in ops.TILE_HEAD_SIZES
        self._memories = {n: self._take_memory(context) for n in self.layers}
        self._turns = memory.allocate(4 * context * shape.rotated, "rotations")
        for first in range(0, context, _POSITIONS_AT_ONCE):
            angles = np.outer(np.arange(first, min(first + _POSITIONS_AT_ONCE, context)), shape.frequencies)
            turns = shape.magnitude * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
            memory.upload(self._turns + 4 * first * shape.rotated, turns.astype(np.float32))
        if self._indexer:
            self._indexer.allocate(backend, context)

    def take_work_space(self, chunk: int) -> None:
        shape, size = self._shape, self._shape.head_size
        self._qkv = self._floats(chunk, shape.heads + 2 * shape.kv_heads, size)
        self._gates = self._floats(chunk, shape.heads, size) if self._is_gated else 0
        at_once = ops.MAX_GEMV_TOKENS if self._has_tiles else _TOKENS_AT_ONCE
        self._scratch = self._floats(at_once, shape.heads, ops.ATTENTION_SPLITS, size + 4)
        self._attended = self._inputs(chunk, shape.heads * size, [layer.output for layer in self._weights.values()])
        self._out = self._floats(chunk, shape.hidden)
        if self._indexer:
            self._indexer.take_work_space(chunk)

    def __call__(self, layer: int, x: ops.Activations, batch: Batch) -> Block:
        shape, weights, memory, indexer = self._shape, self._weights[layer], self._memories[layer], self._indexer
        if weights.gates:
            yield from self._project([weights.gates], x, self._gates, batch)
        if indexer:
            yield from indexer.remember(layer, x, self._turns, batch)
        yield from self._project(weights.qkv, x, self._qkv, batch)
        yield ops.Rope(
            self._qkv,
            memory,
            batch.position,
            self._turns,
            address_of(weights.query_norm),
            address_of(weights.key_norm),
            shape.epsilon,
            shape.interleaved_rotation,
            batch.tokens,
            shape.heads,
            unrotated=shape.head_size - shape.rotated,
            biases=address_of(weights.qkv_biases),
        )
        attended = self._attended.of(batch.is_prefill)
        whole = ops.DecodeAttention(
            self._qkv,
            memory,
            batch.position,
            self._scratch,
            attended,
            shape.scale,
            0,
            batch.tokens,
            shape.heads,
            window=min(self._windows.get(layer, 0), memory.capacity),
            sinks=address_of(weights.sinks),
            gates=self._gates,
        )
        is_tiled = batch.is_prefill and self._has_tiles
        at_once = min(batch.tokens if is_tiled else _TOKENS_AT_ONCE, indexer.at_once if indexer else batch.tokens)
        for first in range(0, batch.tokens, at_once):
            part = replace(whole, first_token=first, tokens=min(at_once, batch.tokens - first))
            if indexer:
                part = replace(part, selection=(yield from indexer.select(layer, batch, first, part.tokens, is_tiled)))
            yield ops.FlashAttention(part) if is_tiled else part
        yield from self._project([weights.output], attended, self._out, batch)
        return ops.WeightedSum(self._out, 1, biases=address_of(weights.output_biases))
