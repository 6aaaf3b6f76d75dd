"""How time and memory grow at ten times the usual prompt, and what refilling a prompt's slots costs."""

import argparse
import math
import os
from functools import partial
from statistics import median
from time import perf_counter

from figures import print_heading, print_row, resident_bytes

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.engine.engine import Engine
from strata_core.util.sizes import MIB
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile

SHORT = 158


def read(model: Engine, tokens: int) -> None:
    model.emptied().prefill([token % model.network.vocabulary for token in range(tokens)])


def refill_milliseconds(model: Engine, tokens: int) -> float:
    times = []
    for _ in range(3):
        sequence = model.emptied()
        for token in range(96):  # only slots that decoding has used are refilled
            sequence.decode([token])
        read(model, tokens)
        assert model.runner.executor.experts
        cache, start = model.runner.executor.experts.cache, perf_counter()
        cache.refill()
        cache.queues.main.synchronise()
        times.append(1e3 * (perf_counter() - start))
    return median(times)


def arithmetic(file: ModelFile, tokens: int) -> float:
    """Multiplications for a prompt of a model whose every layer attends to every position."""
    experts, query_width = find_experts(file), file.tensors["blk.0.attn_q.weight"].shape[0]
    weights = sum(
        math.prod(tensor.shape) * (experts.top_k / experts.count if name in experts.tensor_names else 1)
        for name, tensor in file.tensors.items()
        if name.startswith("blk.")
    )
    return tokens * weights + len(experts.layers) * query_width * tokens**2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--expert-cache", default="4096MiB")
    parser.add_argument("--tokens", type=int, default=4096, help="in the usual prompt")
    arguments = parser.parse_args()
    load, usual = partial(strata.load, arguments.model, arguments.backend, arguments.expert_cache), arguments.tokens

    print_heading("Tokens", "Arithmetic", "Seconds", "Work space, MiB", "Growth: VRAM, MiB", "Host, MiB", labels=0)
    for tokens in (usual, 10 * usual):
        with ModelFile(arguments.model) as file, engine_of(load(tokens)) as model:
            memory, work = model.backend.memory, arithmetic(file, tokens) / arithmetic(file, usual)
            read(model, usual)  # loads the kernels, and fills the cache
            free, resident, start = memory._runtime.free_bytes(), resident_bytes(), perf_counter()
            read(model, tokens)
            seconds, on_host = perf_counter() - start, resident_bytes() - resident
            on_device = 0 if model.backend.device.unified_memory else free - memory._runtime.free_bytes()
            sizes = (f"{nbytes / MIB:,.0f}" for nbytes in (memory.taken()["work space"], on_device, on_host))
            print_row([f"{tokens:,}", f"{work:.1f}", f"{seconds:.2f}", *sizes])
    print()
    print_heading("`STRATA_REFILL_PARTS`", f"After {SHORT} tokens, ms", f"After {usual:,}, ms")
    for by_parts in "01":
        os.environ["STRATA_REFILL_PARTS"] = by_parts
        with engine_of(load(max(SHORT, usual))) as model:
            print_row([by_parts, *(f"{refill_milliseconds(model, tokens):.1f}" for tokens in (SHORT, usual))])


if __name__ == "__main__":
    main()
