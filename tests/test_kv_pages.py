"""The bookkeeping of the KV cache's pages, under seeded histories."""

import numpy as np
import pytest

from strata_core.kv.allocator import PageAllocator
from strata_core.kv.block import Block
from strata_core.kv.layout import REWIND_TOKENS, TableLayout
from strata_core.kv.page_table import PageTable
from strata_core.ops import PAGE_TOKENS

PAGE_BYTES = 1024


@pytest.mark.parametrize("seed", range(8))
def test_the_allocator_gives_the_lowest_free_pages_and_none_twice(seed):
    rng, allocator, addresses, used = np.random.default_rng(seed), PageAllocator(), [], set()
    for _ in range(400):
        action, free = rng.choice(["add", "take", "release", "remove"]), sorted({*range(len(addresses))} - used)
        if action == "add":
            allocator.add(added := rng.integers(1 << 40, size=rng.integers(20)))
            addresses += added.tolist()
        elif action == "take":
            pages = allocator.take(count := rng.integers(len(free) + 1))
            assert pages.tolist() == free[:count]
            assert allocator.addresses(pages).tolist() == [addresses[page] for page in pages]
            used |= set(pages.tolist())
        elif action == "release":
            allocator.release(pages := np.array([page for page in used if rng.random() < 0.5], int))
            used -= set(pages.tolist())
        else:
            allocator.remove_from(first := int(rng.integers(allocator.extent, allocator.count + 1)))
            del addresses[first:]
        assert (allocator.count, allocator.free) == (len(addresses), len(addresses) - len(used))
        assert allocator.extent == max(used, default=-1) + 1


def test_smaller_pages_share_an_allocated_one():
    layout = TableLayout(100, 0)
    for layer in range(3):
        layout.columns(layer, 2, PAGE_BYTES), layout.columns((layer, "index"), 1, 400)
    pages, offsets = layout.packing(PAGE_BYTES)
    assert int(layout.stride) == 9 and layout.pages_per_row(PAGE_BYTES) == 8
    assert (pages.tolist(), offsets.tolist()) == ([0, 1, 6, 2, 3, 6, 4, 5, 7], [0, 0, 0, 0, 0, 400, 0, 0, 0])


@pytest.mark.parametrize("window", [0, 1, 37, 64, 65, 300])
@pytest.mark.parametrize("seed", range(3))
def test_a_token_finds_what_it_attends_to_within_the_pages_that_were_planned(window, seed):
    rng, capacity, chunk = np.random.default_rng(seed), 3000, (8, 100, 512)[seed]
    layout, allocator = TableLayout(capacity, window), PageAllocator()
    layout.columns("layer", 2, PAGE_BYTES)
    allocator.add(PAGE_BYTES * np.arange(2 * layout.most_rows(capacity, chunk)))
    table, entries = PageTable(layout), np.full((layout.rows, 2), 1 << 40)
    stored, ids, prefilled = np.full((allocator.count, PAGE_TOKENS), -1), [], 0

    def places(positions):
        return entries[positions // PAGE_TOKENS], positions[:, None] % PAGE_TOKENS

    def step(count):
        first, stop = len(ids), min(capacity, len(ids) + count)
        table.release_unused(first, stop, prefilled)
        for row in table.lacking(first, stop, allocator):
            table.rows[row] = Block(allocator, allocator.take(2))
            entries[row] = table.rows[row].pages
        ids.extend(rng.integers(1 << 30, size=stop - first))
        stored[places(np.arange(first, stop))] = np.array(ids[first:], int)[:, None] + [0, 1]
        seen = np.arange(max(0, first + 1 - window) if window else 0, stop)
        assert np.array_equal(stored[places(seen)], np.array(ids)[seen, None] + [0, 1])

    for _ in range(30):
        shared = max(0, prefilled - int(rng.integers(rng.choice([REWIND_TOKENS, capacity]))))
        assert table.can_resume(shared) or (window and shared < prefilled - REWIND_TOKENS)
        del ids[shared * table.can_resume(shared) :]
        for _ in range(rng.integers(1, 2 + 600 // chunk)):
            prefilled = len(ids)
            step(chunk)
        prefilled = len(ids)
        for _ in range(rng.integers(120)):
            first = len(ids)
            step(8)
            del ids[first + rng.integers(1, 9) :]  # rejected draft tokens
