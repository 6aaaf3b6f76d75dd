"""A whole model's gated residual."""

from collections.abc import Iterator
from dataclasses import replace

from strata_core import ops
from strata_core.api.gated_residual import GatedWeights, gated_products, has_gated_kernels
from strata_core.nn.ngrams import NGrams
from strata_core.nn.norm import Residual
from strata_core.nn.step import Batch
from strata_core.nn.weights import DenseWeights
from strata_core.util.errors import file_error

_TILED_TYPES = "BF16", "Q8_0"


class StreamsResidual(Residual):
    def __init__(self, weights: DenseWeights, layers: range, ngrams: NGrams | None, drafts: bool) -> None:
        super().__init__(weights, multiple=ops.ACTIVATION_BLOCK)
        file, self._ngrams = weights.file, ngrams
        self._count, self._rank = (file.integer("{arch}.hyper_connection." + key) for key in ("count", "low_rank"))
        if self._count > ops.MAX_STREAMS or self._rank % 8 or self._rank > ops.MAX_RANK:
            raise file_error(file.path, f"has {self._count} streams and gates of rank {self._rank}: not supported")
        self._weights = [self._read(weights, f"blk.{n}.hc_{half}", True) for n in layers for half in ("attn", "ffn")]
        self._weights.append(self._read(weights, "output_hc", False))
        for name in ("hc_attn", "hc_ffn", "nextn.hc_head") * drafts:
            self._weights.append(self._read(weights, f"blk.{len(layers)}.{name}", name != "nextn.hc_head"))

    def _read(self, weights: DenseWeights, prefix: str, injects: bool) -> GatedWeights:
        width = self._count * self.hidden
        rows = {f"{prefix}_down.weight": self._rank} | ({f"{prefix}_inject.weight": self._count} if injects else {})
        down, *inject = map(weights.keep, weights.side_by_side(f"{prefix}_down_inject.weight", rows, width))
        up = weights.matrix(f"{prefix}_up.weight", width, self._rank)
        return GatedWeights(weights.vector(f"{prefix}_norm.weight", width), down, up, inject[0] if inject else None)

    def _has_tiles(self, weights: GatedWeights) -> bool:
        """Tiles of its own, which round its weights to bfloat16."""
        suits = weights.down.type.name in _TILED_TYPES and weights.up.type.name in _TILED_TYPES
        is_alike = not weights.inject or weights.inject.type == weights.down.type
        return self._backend.has_tiles and self._count <= ops.TILE_STREAMS and suits and is_alike

    def take_work_space(self, chunk: int) -> None:
        count, rank, width = self._count, self._rank, self._count * self.hidden
        self._slices, others = -(-width // ops.HYPER_SLICE), [w for w in self._weights if not self._has_tiles(w)]
        self.stream, self._normalised = (self._floats(chunk, width) for _ in range(2))
        self.embedded, self._low, self._injection = (self._floats(chunk, size) for size in (self.hidden, rank, count))
        self._partials = self._floats(chunk, self._slices, rank + count)
        self._gates = self._floats(chunk, width) if others else 0
        self._wide = self._inputs(chunk, width, [])  # floats read `normalised` itself
        self._narrow = self._inputs(chunk, rank, [joint.up for joint in others])

    def join(self, joint: int, output: ops.WeightedSum, x: ops.Activations, batch: Batch) -> Iterator[ops.Operation]:
        weights, tokens, spare = self._weights[joint], batch.tokens, self.embedded  # which joint 0 has done with
        streams = ops.HyperState(tokens, self._count, self.hidden, self._rank, self._normalised, self._partials)
        split = self._backend.settings.text("GR_PATH") != "plain"
        written, injection = (output.values, self._injection) if joint else (self.embedded, 0)
        if output.count and output != ops.WeightedSum(output.values, 1):
            yield ops.Combine(output, written := spare, tokens, self.hidden)
        if self._ngrams and joint == 2 * self._ngrams.layer:
            yield ops.HyperNorm(streams, self.stream, written, injection, 0, self._epsilon, split)
            yield from self._ngrams(streams, self.stream, batch)
            written = 0
        norm = ops.HyperNorm(streams, self.stream, written, injection, weights.gain.address, self._epsilon, split)
        if batch.is_prefill and self._has_tiles(weights):
            yield replace(norm, forms=self._wide.prompt)
            yield from self._read_on_tiles(weights, streams, x)
        elif not batch.is_prefill and all(has_gated_kernels(weight.type) for weight in weights):
            yield norm
            yield from gated_products(self._backend, weights, streams, spare, self._injection)
            yield ops.Activate(spare, x, tokens)
        else:
            yield from self._read_by_products(weights, norm, x, batch)

    def _read_on_tiles(
        self, weights: GatedWeights, streams: ops.HyperState, x: ops.Activations
    ) -> Iterator[ops.Operation]:
        wide, low, injection = self._wide.prompt, self._narrow.prompt, self._injection if weights.inject else 0
        yield ops.HyperDownGemm(weights.down.type, streams, weights.first_matrices, wide)
        yield ops.HyperActivate(streams, self._slices, self._rank + self._count, self._low, injection)
        yield ops.Activate(self._low, low, streams.tokens)
        yield ops.HyperUpGemm(weights.up.type, streams, weights.up.address, low, wide, x)

    def _read_by_products(
        self, weights: GatedWeights, norm: ops.HyperNorm, x: ops.Activations, batch: Batch
    ) -> Iterator[ops.Operation]:
        wide, streams = replace(self._wide.of(batch.is_prefill), values=self._normalised), norm.hyper
        first = [weights.down, weights.inject] if weights.inject else [weights.down]
        yield norm if all(weight.type.is_float for weight in first) else replace(norm, forms=wide)
        yield from self._project(first, wide, self._partials, batch)
        rows = sum(weight.rows for weight in first)
        yield ops.HyperActivate(streams, 1, rows, self._low, self._injection if weights.inject else 0)
        yield from self._project_floats([weights.up], self._low, self._narrow, self._gates, batch)
        yield ops.HyperMean(streams, self._gates, x)
