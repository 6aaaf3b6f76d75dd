"""Builds the operations and buffers of products, for the layers and for the self-check."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

from strata_core.ops import (
    ACTIVATION_BLOCK,
    PACKED_BLOCK_BYTES,
    SHORT_TILE_TOKENS,
    Activations,
    Gemm,
    Gemv,
    Groups,
    Matrix,
    Misses,
    Operation,
)
from strata_core.runtime.geometry import has_few_tiles
from strata_core.runtime.memory import Memory
from strata_core.runtime.overlay import Take, own_work_space
from strata_core.util.sizes import round_up
from strata_core.weights.types import QuantType

if TYPE_CHECKING:
    from strata_core.runtime.backend import Backend

_ROW_BLOCK_BYTES = 4 * ACTIVATION_BLOCK
_NO_MATRIX, _NO_GROUPS, _NO_MISSES = Matrix(), Groups(), Misses()


def _take_activations(take: Take, rows: int, width: int) -> Activations:
    blocks = rows * -(-width // ACTIVATION_BLOCK)
    return Activations(take(blocks * _ROW_BLOCK_BYTES), take(blocks * PACKED_BLOCK_BYTES), width)


def allocate_activations(memory: Memory, rows: int, width: int) -> Activations:
    return _take_activations(own_work_space(memory), rows, width)


@dataclass(frozen=True)
class Inputs:
    """One buffer of activations, in the forms that a window's products read and in those that a prompt's do."""

    window: Activations
    prompt: Activations

    def of(self, is_prefill: bool) -> Activations:
        return self.prompt if is_prefill else self.window


def allocate_inputs(
    backend: "Backend", rows: int, window_rows: int, width: int, types: Iterable[QuantType], take: Take | None = None
) -> Inputs:
    """`types` are those of the weights that it will meet. With a float among them, a prompt keeps every form."""
    take = take or own_work_space(backend.memory)
    if not backend.has_tiles:
        return Inputs(*[_take_activations(take, rows, width)] * 2)
    keeps_all = any(kind.is_float for kind in types)
    window = _take_activations(take, rows if keeps_all else min(rows, window_rows), width)
    rounded = take(2 * rows * round_up(width, ACTIVATION_BLOCK))
    return Inputs(window, replace(window if keeps_all else Activations(0, 0, width), rounded=rounded))


def from_row(rows: Activations, first: int) -> Activations:
    blocks = first * -(-rows.width // ACTIVATION_BLOCK)
    return replace(
        rows, values=rows.values + blocks * _ROW_BLOCK_BYTES, packed=rows.packed + blocks * PACKED_BLOCK_BYTES
    )


def products(
    backend: "Backend",
    matrices: Sequence[tuple[QuantType, Matrix]],
    source: Activations,
    out: int,
    *,
    tokens: int = 0,
    groups: Groups = _NO_GROUPS,
    pairs_per_input: int = 1,
    meanwhile: Misses = _NO_MISSES,
    settled: bool = True,
) -> Iterator[Operation]:
    """Up to three matrices with outputs side by side, in one operation for each run of one type."""
    stride = sum([matrix.rows for _, matrix in matrices])
    for kind, run in groupby(matrices, key=itemgetter(0)):
        first, second, third, *_ = *[matrix for _, matrix in run], _NO_MATRIX, _NO_MATRIX
        rows = first.rows + second.rows + third.rows
        geometry = backend.geometry(kind, rows, source.width, bool(groups.words))
        product = Gemv(
            kind,
            (first, second, third),
            source,
            out,
            stride,
            tokens,
            groups,
            pairs_per_input,
            meanwhile,
            settled,
            geometry.threads,
            geometry.lanes,
        )
        if source.rounded:
            is_short = (
                groups.capacity <= SHORT_TILE_TOKENS if groups.words else has_few_tiles(rows, tokens, backend.settings)
            )
            yield Gemm(kind, product, is_short)
        else:
            yield product
        out, meanwhile = out + 4 * rows, _NO_MISSES
