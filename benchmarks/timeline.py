"""Show where a decoded token's time goes on the trace model: how long the GPU, PCIe and the CPU are each busy.

The device's side is from PyTorch's profiler, which needs CUDA. Kernels overlap, so each is charged from the end of the
one before it. The link counts as busy during the kernels that pull misses, beyond what those take with none.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
from torch.profiler import ProfilerActivity, profile

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.cli.workloads import OPENING
from strata_core.experts.offload.policy import OffloadPolicy

SETTLING, TOKENS = 200, 32


def charges(kernels: list[tuple[str, float, float]]) -> dict[str, float]:
    """Milliseconds in all, from each kernel's name, start and end in microseconds."""
    by_role, last_end, last_role = defaultdict(list), kernels[0][1], ""
    is_shared = False  # of the current layer, since some steps go without a share
    for name, start, end in kernels:
        is_shared = "OffloadSubmit" in name or (is_shared and "CacheLookup" not in name)
        if "FetchKernel" in name and is_shared:
            by_role["beside"].append(end - max(start, last_end))
            continue
        fetches = "OffloadSubmit" in name or "FetchKernel" in name
        role = "pull" if fetches else "collect" if "OffloadWait" in name else "other"
        role = "gate and up" if last_role == "pull" else role
        by_role[role].append(end - (start if "CopyKernel" in name else last_end))
        last_end, last_role = end, role
    total = {role: sum(times) / 1e3 for role, times in by_role.items()}
    least = {role: float(np.percentile(times, 5)) * len(times) / 1e3 for role, times in by_role.items()}
    beyond = defaultdict(float, {role: total[role] - least[role] for role in by_role})
    link, waiting = beyond["pull"] + beyond["gate and up"], beyond["collect"]
    whole = sum(total.values()) - total.get("beside", 0)
    return {
        "The device's part of a token": whole,
        "of which the GPU computes": whole - link - waiting,
        "waits for the link": link,
        "waits for the CPU after that": waiting,
        "The link finishes admissions beside the GPU": beyond["beside"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--expert-cache", default="4096MiB")
    arguments = parser.parse_args()
    with engine_of(strata.load(arguments.model, "cuda", arguments.expert_cache, max_context=4096)) as model:
        sequence = model.emptied()
        sequence.prefill(list(range(OPENING)))
        for _ in range(SETTLING):
            sequence.decode([sequence.length])
        with (
            mock.patch.object(
                OffloadPolicy, "saw_decode", autospec=True, side_effect=OffloadPolicy.saw_decode
            ) as steps,
            profile(activities=[ProfilerActivity.CUDA]) as profiler,
        ):
            before = model.stats
            for _ in range(TOKENS):
                sequence.decode([sequence.length])
            misses = (model.stats - before).misses
        with tempfile.TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(str(trace := Path(scratch, "trace.json")))
            events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "kernel"]
        kernels = sorted(((e["name"], e["ts"], e["ts"] + e["dur"]) for e in events), key=lambda kernel: kernel[2])
        print(f"The mean of {TOKENS} tokens, with {misses / TOKENS:.1f} misses each, in ms")
        for label, milliseconds in charges(kernels).items():
            print(f"| {label} | {milliseconds / TOKENS:.2f} |")
        if errands := [call.args[-2:] for call in steps.call_args_list if call.args[-2]]:
            experts, seconds = (sum(column) / TOKENS for column in zip(*errands, strict=True))
            print(f"| The CPU computes {experts:.1f} experts | {1e3 * seconds:.2f} |")
        print(f"It had a share in {len(errands)} of the tokens")


if __name__ == "__main__":
    main()
