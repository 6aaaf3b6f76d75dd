"""Allocates all of a model's memory. It copies nothing, so it also serves to plan for another machine."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from strata_core import ops
from strata_core.engine.context_plan import ContextPlanner, context_limit
from strata_core.engine.division import Share
from strata_core.engine.host_pages import HostPages
from strata_core.engine.memory_plan import SHORT_CHUNK, MemoryPlan, chunk_sizes, least_room, plan_memory
from strata_core.engine.page_supply import PageSupply
from strata_core.engine.placement import Placement, place_weights
from strata_core.engine.request import Request
from strata_core.engine.stage_plan import StagePlan
from strata_core.engine.tracing import MAX_DECODE_TOKENS, ModelPrograms
from strata_core.engine.weight_loader import allocate_weights
from strata_core.engine.weights_in_ram import allocate_in_ram, layers_for_ram
from strata_core.experts.cache import ExpertCache
from strata_core.experts.host_cache import HostCache
from strata_core.experts.pool import Pool
from strata_core.experts.runner import group_words
from strata_core.kv.allocator import Addresses
from strata_core.kv.cache import SequenceCache
from strata_core.models.architectures import Network
from strata_core.nn.weights import Weight
from strata_core.ops.tensor import NULL, Tensor
from strata_core.runtime.backend import Backend
from strata_core.runtime.memory import LINE, NoRoomError
from strata_core.runtime.queue import open_queues
from strata_core.runtime.self_check import build_and_check
from strata_core.util.sizes import MIB, round_up
from strata_core.weights.experts import ExpertSet

_SLOT_SHARE = 1 / 64  # of free memory, the most that further sequences' tables and states take by default
_CONVERSATION_BYTES, _CONVERSATION_SHARE = 8192 * MIB, 1 / 4  # an automatic conversation cache, and of the spare RAM


class ModelMemory:
    """A model's memory. Weights come first; the arena, the expert cache and the KV cache divide what is left."""

    def __init__(
        self,
        backend: Backend,
        network: Network,
        request: Request,
        max_context: int | None,
        drafts: bool = False,
        share: Share | None = None,
    ) -> None:
        """With a `share`, it is the memory of one stage."""
        capacity = context_limit(network.weights.file, max_context)
        self.backend, self.network, self.cache = backend, network, SequenceCache(capacity, request.kv)
        experts, top_k = network.experts, network.experts.top_k if network.experts else 1
        self.layers = layers = share.layers if share else range(network.weights.layers)
        if share:
            backend.memory.restrict(share.device_bytes, share.host_bytes)
            with_mtp = range(layers.start, layers.stop + (layers.stop == network.weights.layers))
            experts = experts and experts.only(with_mtp)
        sequence_cache = self.cache

        @cache
        def traced(chunk: int, prefetches: bool, has_tiles: bool) -> ModelPrograms:
            return ModelPrograms(backend, network, layers, sequence_cache, chunk, drafts, prefetches)

        # The first trace finds the KV caches and states, and refuses bad options before anything is compiled.
        wanted_chunk = chunk_sizes(backend, request, capacity, top_k)[0]
        first = traced(wanted_chunk, False, backend.has_tiles)
        self.slots = request.parallel or self._affordable_slots(drafts)
        context = ContextPlanner(
            self.cache, max_context is None, top_k, request.expert_cache.unit == "auto", self.slots
        )
        build_and_check(backend, network.types)
        is_chunked = backend.has_tiles and first.has_chunked_delta_rule
        self.chunk_multiple = ops.DELTA_RUN if is_chunked else 1  # a prefill keeps its bits if it is cut at these

        memory = backend.memory
        for entry in self.cache.entries.values():
            memory.bind([entry.tensor], entry.purpose)
        self.page_tables = {
            layout: memory.empty((self.slots * layout.rows, len(layout.sizes)), np.uint64, "page tables")
            for layout in self.cache.layouts.values()
        }
        for layout, table in self.page_tables.items():
            layout.place(table)
        self.states = self._allocate_states(self.slots * (1 + drafts))  # each slot's, and then its copy before a draft

        weights = network.weights.resident
        if share:  # its layers may also run the next one's router, to prefetch
            named = traced(wanted_chunk, backend.settings.flag("IO_PREFETCH"), backend.has_tiles).buffers()
            weights = [weight for weight in weights if weight.tensor.buffer in named]
        kv_bytes = context.demand(context.lengths[0], wanted_chunk).own_bytes()
        placement = self._place(request, weights, experts, kv_bytes, is_stage=bool(share))
        self.disk = placement.disk
        prefetches = bool(self.disk) and backend.settings.flag("IO_PREFETCH")

        @cache
        def work_space(chunk: int) -> list[Tensor]:
            programs = traced(chunk, prefetches, backend.has_tiles)
            words = group_words(experts.count, MAX_DECODE_TOKENS * top_k, chunk * top_k) if experts else 0
            return [Tensor((words,), np.int32), programs.inputs.words, programs.arena]

        chunks = chunk_sizes(backend, request, capacity, top_k, self.chunk_multiple)
        self.queues = open_queues(backend)

        def allocate(
            in_ram: list[list[Weight]], chunks: list[int], lengths: list[int]
        ) -> tuple[MemoryPlan, list[Pool], HostCache | None]:
            with memory.all_or_nothing():
                pinned, self.weight_fetches = allocate_in_ram(memory, in_ram)
                others = [weight for weight in weights if weight.tensor.buffer not in self.weight_fetches]
                self.to_copy = pinned + allocate_weights(memory, others, placement.in_place)
                plan, pools, host_cache = plan_memory(
                    backend, experts, request, placement, chunks, work_space, context, lengths
                )
            nbytes = sum(weight.data.nbytes for weight in pinned)
            return replace(plan, layers_in_ram=len(in_ram), dense_ram_bytes=nbytes), pools, host_cache

        def first_that_fits() -> tuple[MemoryPlan, list[Pool], HostCache | None]:
            """Some layers move to RAM before the chunk gets very short, and before the context is halved twice."""
            short = next((chunk for chunk in chunks if chunk <= SHORT_CHUNK), chunks[-1])
            for tokens in context.lengths if self._is_filled_by(weights) else ():
                with suppress(NoRoomError):
                    lengths = [length for length in context.lengths if tokens // 2 <= length <= tokens]
                    return allocate([], chunks[: chunks.index(short) + 1], lengths)
                needed = least_room(backend, experts, request, work_space(short), context.demand(tokens, short))
                with suppress(NoRoomError):
                    return allocate(layers_for_ram(weights, memory.free_bytes() - needed), chunks, [tokens])
            return allocate([], chunks, context.lengths)

        self.plan, pools, host_cache = first_that_fits()
        assert self.plan.context
        self.context = self.plan.context
        self.groups = work_space(self.plan.chunk)[0]
        self.programs = traced(self.plan.chunk, prefetches, backend.has_tiles)
        self.programs.place()
        memory.bind([self.programs.pinned_inputs.words], "input", pinned=True)
        if self.programs.has_head:
            memory.bind(self.programs.logits.pinned, "logits", pinned=True)
        if self.programs.links:
            memory.bind(self.programs.links, "residual between stages", pinned=True)
        self.expert_cache = None
        if experts:
            self.expert_cache = ExpertCache(
                backend,
                experts,
                self.queues,
                pools,
                host_cache,
                preloads=True,
                expects_loans=self.context.expects_loans,
            )
        self.pages = PageSupply(backend, self.context, self.expert_cache, pools)
        self.host_pages = HostPages(backend, self.queues.main, self.context.page_bytes)
        # A batch with more experts than a pool has slots would run in waves, which is slower than taking turns.
        self.parallel = request.parallel or min([self.slots, *(pool.plan.slots // top_k for pool in pools)])
        usual = min(_CONVERSATION_BYTES, int(_CONVERSATION_SHARE * (memory.pinnable - placement.paged_bytes)))
        self.conversation_bytes = max(0, usual) if request.conversation_bytes is None else request.conversation_bytes

    @cached_property
    def stage_plan(self) -> StagePlan:
        backend = self.backend
        return StagePlan(
            f"{backend.plugin.name}:{backend.device.index} on {backend.device.name}",
            self.layers,
            self.plan,
            self.context,
            [layout.without_layers() for layout in self.page_tables],
            self.pages.first_pages,
            self.states.address,
            self.states.width if self.states else 0,
            self.slots,
            self.parallel,
            self.chunk_multiple,
            self.conversation_bytes,
        )

    def write_page_table(self, index: int, row: int, entries: Addresses) -> None:
        self.backend.memory.upload(list(self.page_tables.values())[index][row:], entries)

    def _place(
        self, request: Request, weights: list[Weight], experts: ExpertSet | None, kv_bytes: int, is_stage: bool
    ) -> Placement:
        backend, shards = self.backend, self.network.weights.file.shards
        beside_experts = kv_bytes + sum(each.data.nbytes for each in weights) if backend.device.unified_memory else 0
        host_bytes = beside_experts + experts.nbytes if experts else 0  # the disk tier would only copy a dense model
        stored = [weight.stored for weight in weights if weight.stored]
        sample = experts.largest_tensor if experts else max(stored, key=lambda tensor: tensor.nbytes)
        if not is_stage:
            return place_weights(backend, request, shards, host_bytes, sample)
        stored += {part.tensor for layer in experts.layers.values() for part in layer.parts} if experts else ()
        backend.memory.map_only(stored)
        return place_weights(backend, request, shards, host_bytes, sample, sum(tensor.nbytes for tensor in stored))

    def _is_filled_by(self, weights: list[Weight]) -> bool:
        """Dense weights are read in every step, so they leave a GPU only if it is they that have filled it."""
        nbytes = sum(weight.data.nbytes for weight in weights)
        return not self.backend.device.unified_memory and 2 * nbytes >= self.backend.memory.free_bytes()

    def _state_bytes(self) -> int:
        """Returns the size of one sequence's recurrent states, in whole pages, as which they are saved."""
        return round_up(
            sum(round_up(state.nbytes, LINE) for state in self.cache.states.values()), self.cache.page_bytes
        )

    def _affordable_slots(self, drafts: bool) -> int:
        tables = sum(8 * layout.rows * len(layout.sizes) for layout in self.cache.layouts.values())
        each = tables + (1 + drafts) * self._state_bytes()
        return min(MAX_DECODE_TOKENS, 1 + int(_SLOT_SHARE * self.backend.memory.free_bytes()) // each)

    def _allocate_states(self, copies: int) -> Tensor:
        """Returns [copies, bytes], or NULL. The layers' own tensors lie in the first row."""
        if not (states := list(self.cache.states.values())):
            return NULL
        nbytes = self._state_bytes()
        self.cache.state_stride.set(nbytes // 4)
        others = Tensor((copies * nbytes - sum(round_up(state.nbytes, LINE) for state in states),), np.uint8)
        return self.backend.memory.bind([*states, others], "recurrent state").view(copies, nbytes)
