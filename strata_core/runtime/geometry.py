"""Chooses how a GPU divides a GEMV or a GEMM among its threads."""

from dataclasses import dataclass

from strata_core.ops import ACTIVATION_BLOCK, SHORT_TILE_TOKENS, TILE_TOKENS
from strata_core.settings.resolve import Settings
from strata_core.weights.types import QuantType

_SMALLEST_BLOCK = 64
_TYPICAL_GROUPS = 8  # a constant, not the call's own count: the lanes fix the order of a row's sum


@dataclass(frozen=True)
class Geometry:
    threads: int  # in a block
    lanes: int  # that share a row


def choose_geometry(
    settings: Settings, subgroup: int, kind: QuantType, rows: int, columns: int, grouped: bool
) -> Geometry:
    """Few lanes to a row waste least on tails and reductions; more are taken for long rows or to fill the device."""
    threads = settings.integer("PRODUCT_THREADS")
    if settings.flag("MMVQ_WARP1") and not grouped:
        return Geometry(threads, subgroup)
    if kind.is_float:
        loads, widest, row_groups = -(-columns * kind.block_bytes // 16), threads, rows
    else:
        loads, widest, row_groups = columns // ACTIVATION_BLOCK, subgroup, rows // 2
    if grouped:
        row_groups *= _TYPICAL_GROUPS
    lanes = min(settings.integer("PRODUCT_MIN_LANES"), widest)
    while lanes < min(widest, loads) and (
        loads > lanes * settings.integer("PRODUCT_LANE_LOADS") or row_groups * lanes < settings.integer("PRODUCT_FILL")
    ):
        lanes *= 2
    if not kind.is_float and row_groups * lanes >= settings.integer("PRODUCT_LARGE"):
        threads = _SMALLEST_BLOCK  # a block holds its local memory until its slowest sub-group ends
    return Geometry(threads, lanes)


def has_few_tiles(rows: int, tokens: int, settings: Settings) -> bool:
    """Returns whether a dense GEMM is too small to fill the device with long tiles."""
    return rows * tokens < settings.integer("TILE_FILL")


def tile_capacity(pairs: int, experts: int, settings: Settings) -> int:
    """Returns the most pairs in a grouped GEMM's groups. A long tile takes its time however few of its tokens exist."""
    return SHORT_TILE_TOKENS if pairs <= experts * settings.integer("TILE_SHORT_PAIRS") else TILE_TOKENS
