"""Plans the context: how many tokens the KV cache can grow to, and where its pages will come from."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from strata_core.engine.tracing import MAX_DECODE_TOKENS
from strata_core.experts.plan import PoolPlan
from strata_core.kv.cache import SequenceCache
from strata_core.util.checks import checked_integer
from strata_core.util.errors import InputError, quoted
from strata_core.util.sizes import format_size
from strata_core.weights.gguf_file import ModelFile

MAX_CONTEXT = 1 << 22
# An automatic context gets this many tokens even if the expert cache must be smaller for it. Where pages come from free
# memory, those for this many are allocated at load, so that a short conversation never waits for the driver.
USUAL_CONTEXT = 8192
_SHORTEST_CONTEXT = 256


def parse_context(given: str | int) -> int | None:
    """Returns `max_context` as a number of tokens, or None for auto."""
    if isinstance(given, str) and given.strip().lower() == "auto":
        return None
    if not isinstance(given, Integral):
        raise InputError(f"max_context must be auto or an integer from 1 to {MAX_CONTEXT:,}, not {quoted(given)}")
    return checked_integer(given, "max_context", 1, MAX_CONTEXT)


def context_limit(file: ModelFile, max_context: int | None) -> int:
    """Returns the context that was named, or else the model's own, which memory may cut short."""
    return max_context or min(file.integer("{arch}.context_length", USUAL_CONTEXT), MAX_CONTEXT)


@dataclass(frozen=True)
class ContextPlan:
    tokens: int
    is_cut_short: bool  # memory holds fewer tokens than the model is for
    page_bytes: int
    pages: int  # in a full context
    shared_pages: int  # for all the sequences that run together
    own_pages: int  # those of them that come from free memory, which go first. The others lie in the experts' slots.
    lendable: tuple[int, ...]  # the slots that each pool of the expert cache may lend
    expects_loans: bool  # a context of the named or the usual length needs some of them
    first_tokens: int  # those whose pages are allocated at load
    first_pages: int

    def __str__(self) -> str:
        borrowed = max(0, self.pages - self.own_pages)
        total, lent = (format_size(pages * self.page_bytes) for pages in (self.pages, borrowed))
        tokens = f"{self.tokens:,} tokens{', as far as memory allows' * self.is_cut_short}"
        line = f"a context of up to {tokens}, whose KV cache grows to {total}"
        if not borrowed:
            return line
        return f"{line}, {lent if self.own_pages else 'all'} of it in the expert cache's coldest slots"

    def remedy(self, option: str) -> str:
        """Returns what a user can do for a longer context. `option` is their name for its limit."""
        return "free some memory, or use an int8 KV cache" if self.is_cut_short else f"raise {option}"


@dataclass(frozen=True)
class PageDemand:
    """The pages that a plan must leave room for, and the slots that could hold them."""

    tokens: int
    pages: int
    page_bytes: int
    kept_slots: int | None  # those that a pool never lends; None if it lends none

    def lendable_slots(self, pool: PoolPlan) -> int:
        if self.kept_slots is None or not pool.slot_pages(self.page_bytes):
            return 0
        return max(0, pool.slots - self.kept_slots)

    def lendable_pages(self, pools: Sequence[PoolPlan]) -> int:
        return sum(self.lendable_slots(pool) * pool.slot_pages(self.page_bytes) for pool in pools)

    def own_bytes(self, pools: Sequence[PoolPlan] = ()) -> int:
        """Returns the free memory that the pages need beside these pools."""
        return max(0, self.pages - self.lendable_pages(pools)) * self.page_bytes

    def __str__(self) -> str:
        return f"keys and values for {self.tokens:,} tokens"


class ContextPlanner:
    """Answers the memory plan's questions about a traced model's KV cache."""

    def __init__(self, cache: SequenceCache, is_auto: bool, top_k: int, may_borrow: bool, slots: int) -> None:
        self._cache, self._slots = cache, slots
        # A pool that keeps this many serves any decode step in one wave, so recorded graphs outlast its loans.
        self._kept_slots = MAX_DECODE_TOKENS * top_k if may_borrow else None
        self.lengths = [min(cache.capacity, USUAL_CONTEXT) if is_auto else cache.capacity]  # to make room for, in turn
        while is_auto and self.lengths[-1] // 2 >= _SHORTEST_CONTEXT:
            self.lengths.append(self.lengths[-1] // 2)

    def demand(self, tokens: int, chunk: int) -> PageDemand:
        return PageDemand(tokens, self._cache.most_pages(tokens, chunk), self._cache.page_bytes, self._kept_slots)

    def plan(self, met: PageDemand, chunk: int, pools: Sequence[PoolPlan], spare_bytes: int) -> ContextPlan:
        """Returns the longest context that the pools and the spare memory hold, which is at least `met`'s."""
        limit, page_bytes = self._cache.capacity, met.page_bytes

        def pages(tokens: int) -> int:
            return self._cache.most_pages(tokens, chunk)

        def tokens_in(count: int) -> int:
            return bisect_right(range(1, limit + 1), count, key=pages)

        own = max(met.own_bytes(pools), spare_bytes) // page_bytes
        tokens, first_tokens = tokens_in(own + met.lendable_pages(pools)), min(tokens_in(own), USUAL_CONTEXT)
        return ContextPlan(
            tokens,
            is_cut_short=tokens < limit,
            page_bytes=page_bytes,
            pages=pages(tokens),
            shared_pages=min(own + met.lendable_pages(pools), self._slots * pages(tokens)),
            own_pages=min(own, self._slots * pages(tokens)),
            lendable=tuple(map(met.lendable_slots, pools)),
            expects_loans=own < met.pages,
            first_tokens=first_tokens,
            first_pages=pages(first_tokens),
        )
