"""The standard workloads. They feed consecutive ids, since on a model made from a routing trace t + 1 follows t."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

from strata_core.errors import InputError
from strata_core.models.session import Session

OPENING = 512  # ids read before decoding, untimed
DECODE_STEPS = 1024
_WINDOW = 4
_REQUESTS = 5


@dataclass(frozen=True)
class _Prompt:
    first: int
    tokens: int
    stride: int  # from one request's first id to the next's
    unit: str


_PROMPTS = {
    "prompt158": _Prompt(2048, 158, 400, "ms"),
    "prompt452": _Prompt(2048, 452, 398, "ms"),
    "prompt4096": _Prompt(4096, 4096, 0, "tok/s"),
}
WORKLOADS = ("decode", "window4", *_PROMPTS)  # they run in this order, each from the cache that the last left


def _window_starts(decode_steps: int) -> range:
    return range(OPENING + decode_steps, OPENING + decode_steps + max(decode_steps // 2, 1), _WINDOW)


def context_needed(names: Collection[str], decode_steps: int) -> int:
    needs = {"decode": OPENING + decode_steps, "window4": _window_starts(decode_steps)[-1] + _WINDOW}
    needs |= {name: prompt.tokens for name, prompt in _PROMPTS.items()}
    for name in names:
        if name not in needs:
            raise InputError(f"there is no workload {name!r:.60}; choose from {', '.join(WORKLOADS)}")
    return max((needs[name] for name in names), default=0)


class _Bench:
    """Every call of the model ends with a greedy choice on the host, and that is timed with it."""

    def __init__(self, model: Session) -> None:
        self._model, self._context = model, model.emptied()
        self.vocabulary = model.network.vocabulary
        self.results: dict[str, dict[str, Any]] = {}

    def _ids(self, first: int, count: int) -> list[int]:
        return [token % self.vocabulary for token in range(first, first + count)]

    def _read(self, ids: list[int]) -> int:
        return int(self._context.prompt(ids)[0].argmax())

    @contextmanager
    def _measuring(self, name: str, unit: str) -> Iterator[dict[str, Any]]:
        result: dict[str, Any] = {"value": None, "unit": unit}
        before = self._model.stats
        yield result
        self.results[name] = result | {"hit_rate": (self._model.stats - before).hit_rate}
        logging.getLogger("strata").info(f"{name}: {result['value']:,.1f} {unit}")

    def decode(self, steps: int) -> int:
        """Returns the last token chosen."""
        token = self._read(self._ids(0, OPENING))
        with self._measuring("decode", "tok/s") as result:
            start = perf_counter()
            for _ in range(steps):
                token = int(self._context.window([token])[0].argmax())
            result["value"] = steps / (perf_counter() - start)
        return token

    def windows(self, starts: range) -> None:
        if not self._context.length:  # decode was left out, and attention should still see as long a context
            self._read(self._ids(0, starts[0]))
        windows = [self._ids(first, _WINDOW) for first in starts]
        with self._measuring("window4", "tok/s") as result:
            start = perf_counter()
            for ids in windows:
                self._context.window(ids)[0].argmax()
            result["value"] = _WINDOW * len(windows) / (perf_counter() - start)

    def prompts(self, name: str, prompt: _Prompt) -> None:
        with self._measuring(name, prompt.unit) as result:
            seconds = median(self._first_token(prompt, request) for request in range(_REQUESTS))
            result["value"] = 1e3 * seconds if prompt.unit == "ms" else prompt.tokens / seconds

    def _first_token(self, prompt: _Prompt, request: int) -> float:
        ids = self._ids(prompt.first + request * prompt.stride, prompt.tokens)
        self._model.emptied()
        start = perf_counter()
        self._read(ids)
        return perf_counter() - start


def run_workloads(
    model: Session, names: Collection[str] = WORKLOADS, decode_steps: int = DECODE_STEPS
) -> dict[str, Any]:
    """Returns {"workloads": {name: {"value", "unit", "hit_rate"}}, "on_trace": a bool, or None without decode}."""
    model.emptied().require_room(context_needed(names, decode_steps))
    bench, on_trace = _Bench(model), None
    if "decode" in names:
        on_trace = bench.decode(decode_steps) == (OPENING + decode_steps) % bench.vocabulary
    if "window4" in names:
        bench.windows(_window_starts(decode_steps))
    for name, prompt in _PROMPTS.items():
        if name in names:
            bench.prompts(name, prompt)
    return {"workloads": bench.results, "on_trace": on_trace}
