"""The delta rule and the indexer's choice at their real sizes, against NumPy."""

import numpy as np
import pytest

from strata_core import ops
from strata_core.ops.tensor import NULL
from support.arena import relative_error
from support.expert_oracle import sigmoid

_EPSILON = 1e-4  # large enough that a wrong scale before the norm would show


class DeltaCase:
    def __init__(self, tokens, key_heads, heads, size):
        rng, self.sizes = np.random.default_rng(0), (key_heads, heads, size)
        self.qkv = rng.standard_normal((tokens, 2 * key_heads + heads, size), np.float32)
        self.qkv[:, key_heads] += 1  # keys that are alike overwrite one another
        self.qkv[:, : 2 * key_heads] /= np.linalg.norm(self.qkv[:, : 2 * key_heads], axis=-1, keepdims=True)
        self.controls = 3 * rng.standard_normal((tokens, 2, heads), np.float32)
        self.gates = rng.standard_normal((tokens, heads + 1, size), np.float32)
        self.rates, self.gain = -rng.random(heads, np.float32), 1 + rng.random(size, np.float32)
        self.biases = np.resize(np.array([-30, -4, 1, 100], np.float32), heads)

    def expected(self):
        key_heads, heads, size = self.sizes
        state, rows = np.zeros((heads, size, size)), []
        for row, (b, a) in zip(self.qkv.astype(np.float64), self.controls, strict=True):
            q, k, v = (np.resize(part, (heads, size)) for part in np.split(row, [key_heads, 2 * key_heads]))
            state *= np.exp(self.rates * np.logaddexp(0, a + self.biases))[:, None, None]
            state += np.einsum("hk,hv,h->hkv", k, v - np.einsum("hk,hkv->hv", k, state), sigmoid(b))
            rows.append(np.einsum("hk,hkv->hv", q, state) / np.sqrt(size))
        normalised = rows / np.sqrt(np.mean(np.square(rows), axis=-1, keepdims=True) + _EPSILON)
        return (normalised * self.gain * sigmoid(self.gates[:, :heads])).reshape(len(rows), -1)

    def run(self, arena, *cuts, tiled=0):
        """The parts that start before `tiled` take the tiles."""
        (key_heads, heads, size), results = self.sizes, []
        held = arena.put(np.full((heads, size, size), np.nan, np.float32))
        for first, last in zip((0, *cuts), (*cuts, len(self.qkv)), strict=True):
            given = map(arena.put, (self.qkv[first:last], self.controls[first:last], self.rates, self.biases))
            gating = arena.put(self.gates[first:last]), (heads + 1) * size, arena.put(self.gain), _EPSILON, True
            out = arena.activations(tokens := last - first, heads * size)
            operation = ops.DeltaRule(*given, held, arena.batch(first), *gating, out, tokens, *self.sizes)
            if first < tiled:
                run_bytes = key_heads * ops.DELTA_KEY_BYTES + heads * ops.DELTA_HEAD_BYTES
                scratch = arena.empty(-(-tokens // ops.DELTA_RUN), run_bytes // 4)
                operation = ops.ChunkedDeltaRule(operation, scratch, arena.empty(tokens, heads, size))
            arena.run(operation)
            results.append(arena.values(out))
        return np.vstack(results)


@pytest.mark.parametrize("size", [128, 96])
def test_the_delta_rule_does_not_depend_on_where_the_tokens_are_cut(arena, size):
    case = DeltaCase(21, 2, 4, size)
    assert relative_error(whole := case.run(arena), case.expected()) < 1e-5
    assert np.array_equal(case.run(arena, 1, 18), whole)


@pytest.mark.parametrize("sizes", [(2, 6, 128), (1, 5, 32)])
def test_the_delta_rule_on_tiles_can_be_cut_between_runs_and_decoded_from(tiles, arena, sizes):
    case = DeltaCase(110, *sizes)
    assert relative_error(whole := case.run(arena, 105, tiled=105), case.expected()) < 2e-3
    assert np.array_equal(case.run(arena, 32, 96, 105, tiled=105), whole)


@pytest.mark.parametrize(("dilation", "unit_heads"), [(1, 2), (3, 0)])
def test_a_convolution_remembers_its_last_tokens(arena, dilation, unit_heads):
    rng, tokens, width, reach = np.random.default_rng(0), 40, 300, 3 * dilation
    source, weights = (rng.standard_normal(s, np.float32) for s in ((tokens, 304), (4, width)))
    padded = np.pad(source[:, :width].astype(np.float64), ((reach, 0), (0, 0)))
    sums = sum(weights[tap] * padded[tap * dilation :][:tokens] for tap in range(4))
    expected = sums * sigmoid(sums)
    for head in np.split(expected, [128, 256], axis=1)[:unit_heads]:
        head /= np.linalg.norm(head, axis=1, keepdims=True)

    def run(*cuts):
        kernel, results = (arena.put(weights), 4, dilation, arena.empty(reach, width)), []
        for first, last in zip((0, *cuts), (*cuts, tokens), strict=True):
            batch, out = arena.batch(first), arena.empty(last - first, width)
            sizes = last - first, width, 128, unit_heads
            arena.run(ops.CausalConv(arena.put(source[first:last]), 304, *kernel, batch, out, *sizes))
            results.append(arena.get(out))
        return np.vstack(results)

    assert relative_error(whole := run(), expected) < 1e-5
    assert np.array_equal(run(1, 3, 22, 38), whole)


@pytest.mark.parametrize("groups", [70, 16500], ids=["a few pages", "more than a GPU's grid"])
def test_groups_are_scored_by_their_rectified_dots(arena, groups):
    rng, position, first, tokens = np.random.default_rng(0), 4 * groups - 30, 2, 19
    projected, pooled = (rng.standard_normal(shape, np.float32) for shape in ((first + tokens, 5, 128), (groups, 128)))
    by_page = np.pad(pooled, ((0, -groups % 16), (0, 0))).reshape(-1, 16 * 128)
    pages = arena.put(np.hstack([np.full((len(by_page), 32 * 128), np.nan, np.float32), by_page])[::-1])  # after keys
    table = pages.address + ops.index_page_bytes(128, 4) * np.arange(len(by_page), dtype=np.uint64)[::-1]
    index, scores = ops.Index(arena.put(table), 1, 128, 4, 4, 4 * groups), arena.empty(tokens, groups)
    given = arena.put(projected), index, arena.batch(position), scores, ops.Selection(scores, 4, 8)
    arena.run(ops.ScoreGroups(*given, first, tokens))
    expected = np.maximum(projected[first:, :4].astype(np.float64) @ pooled.T, 0).sum(axis=1)
    is_whole = np.arange(groups) < (position + first + 1 + np.arange(tokens)[:, None]) // 4
    assert relative_error(np.where(is_whole, arena.get(scores), 0), is_whole * expected) < 1e-5


@pytest.mark.parametrize("levels", [2, 40, 1 << 20])
def test_the_best_groups_are_kept_in_order_and_ties_go_to_the_earlier(arena, levels):
    groups, most, position = 1500, 512, 5997
    scores = np.random.default_rng(0).integers(levels, size=(3, groups)).astype(np.float32)
    selection = ops.Selection(arena.empty(3, most + 1, dtype=np.int32), 4, most)
    index = ops.Index(NULL, NULL, 8, 1, 4, 4 * groups)
    arena.run(ops.SelectGroups(ops.ScoreGroups(NULL, index, arena.batch(position), arena.put(scores), selection, 0, 3)))
    for token, kept in enumerate(arena.get(selection.groups)):
        whole = (position + token + 1) // 4
        assert kept.tolist() == [*np.sort(np.argsort(-scores[token, :whole], kind="stable")[:most]), whole]
