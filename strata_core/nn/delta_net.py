"""Gated DeltaNet: attention's stand-in, whose memory of the past is one matrix for each head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from strata_core import ops
from strata_core.nn.step import Batch, Block, Mixer
from strata_core.nn.weights import DenseWeights, Weight
from strata_core.runtime.backend import Backend
from strata_core.util.errors import file_error
from strata_core.weights.gguf_file import ModelFile


def split_layers(file: ModelFile, layers: range) -> tuple[list[int], list[int]]:
    """A hybrid model's layers of DeltaNet, and of attention."""
    flags = file.integers("{arch}.attention.recurrent_layers", file.integer("{arch}.block_count"))
    interval = file.integer("{arch}.full_attention_interval", 4)
    recurrent = {n for n in layers if (flags[n] if flags else (n + 1) % interval)}
    return sorted(recurrent), [n for n in layers if n not in recurrent]


@dataclass(frozen=True)
class _Layer:
    qkv_and_gates: list[Weight]
    controls: list[Weight]  # b and a
    convolution: Weight
    rates: Weight
    biases: Weight
    gain: Weight
    output: Weight


class DeltaNet(Mixer):
    def __init__(self, weights: DenseWeights, layers: Sequence[int], *, gates_by_sigmoid: bool) -> None:
        file, self.layers, self._by_sigmoid = weights.file, layers, gates_by_sigmoid
        self._hidden = file.integer("{arch}.embedding_length")
        self._epsilon = file.number("{arch}.attention.layer_norm_rms_epsilon")
        self._taps, self._size, self._key_heads, self._heads, self._inner = (
            file.integer("{arch}.ssm." + key)
            for key in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
        )
        size, heads = self._size, self._heads
        is_even = self._inner == heads * size and heads % self._key_heads == 0
        if not is_even or size % 32 or size > ops.MAX_DELTA_SIZE or self._taps - 1 > ops.MAX_REACH:
            sizes = (
                f"{self._key_heads} keys of {size}, {heads} values of {self._inner / heads:g}, and {self._taps} taps"
            )
            raise file_error(file.path, f"has a DeltaNet with {sizes}, which is not supported")
        self._channels = 2 * self._key_heads * size + self._inner
        self._stride = self._channels + self._inner  # of a token's projections, which end with its gates
        self._weights = {n: self._read(weights, f"blk.{n}.") for n in layers}

    def _read(self, weights: DenseWeights, prefix: str) -> _Layer:
        def matrices(merged: str, **rows: int) -> list[Weight]:
            named = {f"{prefix}{name}.weight": count for name, count in rows.items()}
            return list(map(weights.keep, weights.side_by_side(f"{prefix}{merged}.weight", named, self._hidden)))

        return _Layer(
            matrices("attn_qkv_gate", attn_qkv=self._channels, attn_gate=self._inner),
            matrices("ssm_beta_alpha", ssm_beta=self._heads, ssm_alpha=self._heads),
            weights.keep_floats(weights.floats(prefix + "ssm_conv1d.weight", self._channels, self._taps).T),
            weights.vector(prefix + "ssm_a", self._heads),
            weights.vector(prefix + "ssm_dt.bias", self._heads),
            weights.vector(prefix + "ssm_norm.weight", self._size),
            weights.matrix(prefix + "ssm_out.weight", self._hidden, self._inner),
        )

    def allocate(self, backend: Backend, context: int) -> None:
        super().allocate(backend, context)
        matrices, history = self._inner * self._size, (self._taps - 1) * self._channels
        first = self._take_state(len(self.layers) * (matrices + history))
        starts = {n: first + 4 * index * (matrices + history) for index, n in enumerate(self.layers)}
        self._states = {n: (start, start + 4 * matrices) for n, start in starts.items()}
        row = self._stride + 2 * self._heads
        first = self._take_for_replay(len(self.layers) * row)
        starts = {n: first + 4 * ops.MAX_GEMV_TOKENS * index * row for index, n in enumerate(self.layers)}
        self._windows = {n: (start, start + 4 * ops.MAX_GEMV_TOKENS * self._stride) for n, start in starts.items()}
        self.cut_multiple = ops.DELTA_RUN if backend.has_tiles else 1

    def take_work_space(self, chunk: int) -> None:
        widths = self._stride, 2 * self._heads, self._channels, self._hidden
        self._projected, self._controls, self._qkv, self._out = (self._floats(chunk, w) for w in widths)
        self._gated = self._inputs(chunk, self._inner, [layer.output for layer in self._weights.values()])
        if self._backend.has_tiles:
            run_bytes = self._key_heads * ops.DELTA_KEY_BYTES + self._heads * ops.DELTA_HEAD_BYTES
            self._scratch = self._floats(chunk // ops.DELTA_RUN, run_bytes // 4), self._floats(chunk, self._inner)

    def _advance(self, layer: int, projected: int, controls: int, batch: Batch) -> Iterator[ops.Operation]:
        weights, (matrices, history) = self._weights[layer], self._states[layer]
        yield ops.CausalConv(
            projected,
            self._stride,
            weights.convolution.address,
            self._taps,
            1,
            history,
            batch.position,
            self._qkv,
            batch.tokens,
            self._channels,
            head_size=self._size,
            unit_heads=2 * self._key_heads,
        )
        recur = ops.DeltaRule(
            self._qkv,
            controls,
            weights.rates.address,
            weights.biases.address,
            matrices,
            batch.position,
            projected + 4 * self._channels,
            self._stride,
            weights.gain.address,
            self._epsilon,
            self._by_sigmoid,
            self._gated.of(batch.is_prefill),
            batch.tokens,
            self._key_heads,
            self._heads,
            self._size,
        )
        yield ops.ChunkedDeltaRule(recur, *self._scratch) if batch.is_prefill and self._backend.has_tiles else recur

    def __call__(self, layer: int, x: ops.Activations, batch: Batch) -> Block:
        weights = self._weights[layer]
        projected, controls = (self._projected, self._controls) if batch.is_prefill else self._windows[layer]
        yield from self._project(weights.controls, x, controls, batch)
        yield from self._project(weights.qkv_and_gates, x, projected, batch)
        yield from self._advance(layer, projected, controls, batch)
        yield from self._project([weights.output], self._gated.of(batch.is_prefill), self._out, batch)
        return ops.WeightedSum(self._out, 1)

    def replay(self, batch: Batch) -> Iterator[ops.Operation]:
        for layer, window in self._windows.items():
            yield from self._advance(layer, *window, batch)
