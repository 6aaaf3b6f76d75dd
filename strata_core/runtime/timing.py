"""Reports the device's time by phase, for STRATA_PREFILL_TIMING."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from strata_core import ops
from strata_core.runtime.memory import device_errors
from strata_core.runtime.queue import Queues, Timed

_PHASES: dict[type, str] = {
    **dict.fromkeys((ops.Rope, ops.DecodeAttention, ops.FlashAttention), "attention"),
    **dict.fromkeys((ops.IndexTokens, ops.ScoreGroups, ops.SelectGroups), "indexing"),
    **dict.fromkeys((ops.CausalConv, ops.DeltaRule, ops.ChunkedDeltaRule), "recurrence"),
    **dict.fromkeys((ops.TopK, ops.SortByExpert), "routing"),
    ops.Activate: "activations",
    **dict.fromkeys((ops.HyperDownGemm, ops.HyperUpGemm), "gates"),
    **dict.fromkeys((ops.RmsNorm, ops.QkNorm, ops.HyperNorm, ops.HyperActivate, ops.HyperMean), "norms"),
}


def _phase(operation: ops.Operation) -> str:
    gemv = operation.gemv if isinstance(operation, ops.Gemm) else operation
    if isinstance(gemv, ops.Gemv):
        return "experts" if gemv.groups.words else "dense"
    return _PHASES.get(type(operation), "other")


@contextmanager
def timed(label: str, queues: Queues) -> Iterator[None]:
    """Prints a line on stderr about what is run on the two queues, which must be left idle."""
    main, copy = queues
    work, copies = list[Timed](), list[Timed]()
    main.log, copy.log = work, copies
    try:
        yield
    finally:
        main.log = copy.log = None
    phases, seconds = defaultdict[str, float](float), main.runtime.seconds_between
    with device_errors():
        for operation, start, end in work:
            phases[_phase(operation)] += seconds(start, end)
        total, busy = seconds(work[0].start, work[-1].end), sum(seconds(start, end) for _, start, end in copies)
    phases["waiting"] = total - sum(phases.values())
    listed = ", ".join(f"{name} {1e3 * phases[name]:.1f}" for name in sorted(phases, key=lambda name: -phases[name]))
    print(f"{label}: {1e3 * total:.1f} ms = {listed}; PCIe busy {busy / total:.0%}", file=sys.stderr)
