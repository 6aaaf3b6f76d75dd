"""The CPU's share of a layer's misses, which it computes while the link brings the rest."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from strata_core.backend import operations as ops
from strata_core.backend.backend import Backend
from strata_core.backend.memory import NoRoomError, device_errors
from strata_core.backend.steps import Beside, Step, StepCache
from strata_core.backend.tunables import AUTO
from strata_core.cache.balance import Balance, Errands
from strata_core.cache.expert_cache import ExpertCache, Pass
from strata_core.cache.plan import Indices
from strata_core.cache.pool import Routing
from strata_core.layers.host_experts import HostExperts
from strata_core.weights.experts import ExpertSet

Operations = Callable[..., Iterable[ops.Operation]]
_Shape = tuple[Hashable, ...]

MOST_TOKENS = 512  # in a longer chunk, hardly an expert has few enough tokens for the CPU
# Looks at the bell before a device gives up. One takes a GPU 1 to 2 µs, and a display's watchdog allows 2 s.
_PATIENCE = {"gpu": 1 << 18, "processor": 1 << 30}
# With `auto`, a wait of this part of that ends a step's share: workers that lack cores would be late in every layer.
_HASTE = 1 / 256
_SHARE_STEPS = 32  # a change of less than one of these is not worth a copy to the device


def _can_share(backend: Backend, experts: ExpertSet, cache: ExpertCache) -> bool:
    device, wanted = backend.device, backend.settings.text("CPU_SHARE")
    is_wanted = device.is_gpu and not device.unified_memory if wanted == AUTO else float(wanted) > 0
    is_possible = (
        backend.offers(ops.Delegate)
        and cache.pulls_from_the_mapping
        and experts.hidden % ops.ACTIVATION_BLOCK == experts.width % (4 * ops.CUTS) == 0
    )
    if is_wanted and wanted != AUTO and not is_possible:
        logging.getLogger("strata").info("the CPU takes no share: that needs a GPU that pulls misses from the mapping")
    return is_wanted and is_possible


def _seconds_without_a_core() -> float:
    """For which this thread has been ready to run, and had to wait. Not every kernel tells."""
    with suppress(OSError, ValueError, IndexError):
        return 1e-9 * int(Path("/proc/thread-self/schedstat").read_bytes().split()[1])
    return 0.0


class CpuShare:
    def __init__(
        self, backend: Backend, experts: ExpertSet, cache: ExpertCache, tokens: int, results: ops.Results
    ) -> None:
        """For up to so many tokens, and as many pairs as the device's `results` hold. The cache is still empty."""
        self._memory, self._experts, self._cache = backend.memory, experts, cache
        self._most_tokens, self._results = tokens, results
        self._host = HostExperts(self._memory, experts, tokens, results.pairs)
        self._own_bell, self._fraction, *handover = (
            self._memory.place(np.zeros(words, np.int32), "cache records")
            for words in (ops.Bell.BELL_WORDS, 1, ops.Summary.SUMMARY_WORDS, results.pairs, results.pairs)
        )
        self._handover, self._bells = ops.Handover(*handover), (self._host.bell.ctypes.data, self._own_bell)
        self._patience = _PATIENCE["gpu" if backend.device.is_gpu else "processor"]
        wanted = backend.settings.text("CPU_SHARE")
        self._forced = 0.0 if wanted == AUTO else float(wanted)
        self._balance = Balance(cache.time_the_link()) if wanted == AUTO else None
        self._share = 0.0  # as the device has it
        self._misses: int | None = None  # the count after the last step, if it was read
        self._in_hand: Indices | None = None  # the tokens of each of a prompt's experts that the host is computing
        self._missing = 0  # in that layer, with those
        self.is_on = False  # while a window's step is recorded with a share, or a prompt runs with one

    def _settle(self) -> None:
        """After an interruption or a stall, the host may still be at an errand whose memory the next will use."""
        if self._in_hand is not None or self._host.bell[ops.Bell.GAVE_UP]:
            self._host.doorbell.stop()
            self._host.doorbell.take_totals()
            self._in_hand, self._share, self._host.bell[:] = None, 0.0, 0
            self._memory.upload(self._own_bell, self._host.bell)

    @contextmanager
    def _attending(self) -> Iterator[None]:
        """Around whatever may give the host an errand."""
        self._settle()
        try:
            with device_errors():
                self._host.doorbell.attend()
            yield
        finally:
            self._host.doorbell.rest()

    @contextmanager
    def _switched_on(self) -> Iterator[None]:
        self.is_on = True
        try:
            yield
        finally:
            self.is_on = False

    def _post_and_record(self, steps: StepCache, operations: Operations, shape: _Shape, seconds: float) -> None:
        self._cache.post_counts()
        if seconds:
            with self._switched_on():
                steps.record_part(operations, *shape, variant=True, seconds=seconds)

    def _run_shared(self, steps: StepCache, operations: Operations, shape: _Shape, share: float) -> Step:
        bell = self._host.bell
        if not self._share or bell[ops.Bell.WITHDREW] or abs(share - self._share) * _SHARE_STEPS >= 1:
            self._memory.upload(self._fraction, np.array([share * ops.SHARE_ONE], np.uint32))
            self._share, bell[ops.Bell.WITHDREW] = share, 0
        with self._attending():
            with self._switched_on():
                step = steps.get(operations, *shape, variant=True)
            step.run(self._cache.post_counts if self._balance else None)
        return step

    def run_window(self, steps: StepCache, operations: Operations, *shape: Hashable) -> bool:
        """Runs the step with a share or without. False means that the host did not answer, so its results are void."""
        if not (balance := self._balance):
            self._run_shared(steps, operations, shape, self._forced)
            return not self._host.bell[ops.Bell.GAVE_UP]
        kind, is_recorded = (id(steps), shape), steps.has(*shape, variant=True)
        if balance.is_paused:
            start, self._misses = perf_counter(), None
            steps.get(operations, *shape).run()
            balance.sit_out(kind, perf_counter() - start)
            return True

        self._cache.main.synchronise()  # refills are no part of the step's time
        start, idle = perf_counter(), 0.0 if is_recorded else balance.idle_seconds(kind)
        if share := is_recorded and balance.window_share(kind):
            step = self._run_shared(steps, operations, shape, share)
        else:
            # Recording takes as long as several tokens, which a share that gained nothing would never repay.
            step = steps.get(operations, *shape)
            step.run(partial(self._post_and_record, steps, operations, shape, idle))
        seconds, errands = perf_counter() - start, Errands(*self._host.doorbell.take_totals())
        before, self._misses = self._misses, self._cache.window_misses()
        if share and self._host.bell[ops.Bell.GAVE_UP]:
            balance.saw_stall(seconds)
            return False
        if before is not None:
            # Recording may outlast the device in its last piece, and in any piece if it overlaps just one segment.
            ran_over = not is_recorded and (steps.has(*shape, variant=True) or bool(idle and step.segments > 1))
            is_usual = step.is_warm and not ran_over
            balance.saw_step(kind, self._misses - before, seconds if is_usual else None, errands if share else None)
        return True

    def divided(self, work: Pass, routing: Routing, x: ops.Activations) -> Pass:
        """A window's only pass, with some misses handed to the host. The last of a cut one's rows follow beside."""
        host, tensors, (resolve, pull) = self._host, self._experts.layers[routing.layer], work.fetch
        assert isinstance(resolve, ops.Resolve) and isinstance(pull, ops.Pull)
        inner_fraction = ops.SHARE_ONE - ops.SHARE_ONE * tensors.parts[2].nbytes // tensors.nbytes
        misses, pairs = replace(pull.misses, cut=self._handover.summary), routing.pairs
        inputs = x.values, host.inputs, routing.tokens * x.width
        errand = host.errand(routing.layer, routing.tokens, pairs // routing.tokens)
        fetch = [
            replace(resolve, share=ops.Share(self._fraction, inner_fraction, self._handover)),
            ops.Delegate(misses, self._handover, host.posted, pairs, *inputs, *self._bells, errand),
        ]
        waiting = self._patience, self._fraction if self._balance else 0, int(_HASTE * self._patience)
        collect = [
            ops.Collect(self._handover, host.results, replace(self._results, pairs=pairs), *self._bells, *waiting),
            Beside(self._cache.link.runtime, ops.Pull(replace(misses, is_beyond_cut=True))),
        ]
        return replace(work, fetch=fetch, collect=collect)

    @contextmanager
    def prompting(self) -> Iterator[None]:
        """Around a prompt that is short enough for a share."""
        balance, start, waited = self._balance, perf_counter(), _seconds_without_a_core()
        if balance and not balance.shares_prompts:
            yield
        else:
            with self._attending(), self._switched_on():
                yield
        if balance:
            balance.saw_prompt(perf_counter() - start, _seconds_without_a_core() - waited)

    def takes_prompt(self, routing: Routing, x: ops.Activations) -> bool:
        fits = routing.tokens <= self._most_tokens and routing.pairs <= self._results.pairs
        return self.is_on and bool(x.values) and fits

    def post_inputs(self, routing: Routing, x: ops.Activations) -> ops.Copy:
        """For a prompt. It must have run before `take`."""
        return ops.Copy(x.values, self._host.inputs, routing.tokens * x.width)

    def take(self, routing: Routing, routed: Indices, missing: Indices, uses: Indices) -> int:
        """Sets the host to work on the last of a prompt's `missing`, which have the fewest `uses`. Returns how many."""
        count = self._balance.prompt_share(uses[::-1]) if self._balance else int(self._forced * len(missing))
        if count:
            host, top_k = self._host, routing.pairs // routing.tokens
            self._in_hand, self._missing = uses[-count:], len(missing)
            # Lengths are rounded up, so that few steps are ever recorded.
            tokens = min(1 << (routing.tokens - 1).bit_length(), self._most_tokens, self._results.pairs // top_k)
            for_the_host = np.full(self._experts.count + 1, -1, np.int32)  # by id; -1 finds the last
            for_the_host[missing[-count:]] = missing[-count:]
            host.post_whole(for_the_host.take(routed))
            host.doorbell.start(host.errand(routing.layer, tokens, top_k))
        return count

    def collect_prompt(self, routing: Routing) -> Iterator[ops.Operation]:
        if self._in_hand is not None:
            self._host.doorbell.finish()
            if self._balance:
                self._balance.saw_layer(self._in_hand, self._missing, self._host.doorbell.take_totals()[1])
            self._in_hand = None
            yield ops.Collect(self._host.posted, self._host.results, replace(self._results, pairs=routing.pairs))


def open_share(
    backend: Backend, experts: ExpertSet, cache: ExpertCache, tokens: int, results: ops.Results
) -> CpuShare | None:
    """It comes after the plan, which must hold, so it is done without where there is no memory for it."""
    if not _can_share(backend, experts, cache):
        return None
    try:
        with backend.memory.all_or_nothing():
            return CpuShare(backend, experts, cache, tokens, results)
    except NoRoomError as error:
        logging.getLogger("strata").warning(f"the CPU takes no share: {error}")
        return None
