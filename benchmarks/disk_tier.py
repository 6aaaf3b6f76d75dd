"""Decoding from the disk with a cold page cache, with and without reading ahead: speed, the disk's rate, and memory.

A model made from a routing trace can be foreseen from its embedding, so only a real one can judge reading ahead.
To set llama.cpp beside it, run this under a limit on RAM, as by `systemd-run --user --scope -p MemoryMax=6G`.
"""

import argparse
import ctypes
import mmap
import os
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from figures import print_heading, print_row, resident_bytes, spread
from llama_build import LlamaBuild, add_llama_arguments
from llama_workloads import llama_server

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.convert import default_model
from strata_core.engine.sampler import Sampling
from strata_core.experts.budget import parse_budget
from strata_core.experts.host_cache import HostCache
from strata_core.runtime.host_memory import available_bytes
from strata_core.text.chat import chat_ids
from strata_core.util.sizes import MIB, format_size
from strata_core.weights.disk import Disk
from strata_core.weights.gguf_file import ModelFile, Shard

QUESTION = "Explain in detail why the sky is blue."
OPENING = 64  # ids, for a model with no tokenizer


def cached_bytes(shard: Shard) -> int:
    pages = np.zeros(-(-shard.nbytes // mmap.PAGESIZE), np.uint8)
    ctypes.CDLL(None).mincore(*map(ctypes.c_size_t, (shard.address, shard.nbytes, pages.ctypes.data)))
    return int(np.sum(pages & 1)) * mmap.PAGESIZE


def evict(file: ModelFile) -> None:
    for shard in file.shards:
        with shard.path.open("rb") as opened:
            os.fsync(opened.fileno())  # pages that have still to be written would stay
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def direct_rate(shard: Shard) -> float:
    """Measures the disk's rate in long runs, with many reads in flight."""
    piece = min(64 * MIB, shard.nbytes)
    offsets = range(0, min(shard.nbytes - piece + 1, 8 * piece), piece)
    with closing(Disk([shard], 16)) as disk:
        start = time.perf_counter()
        for offset in offsets:
            disk.gather(shard, [offset], piece)
        return len(offsets) * piece / (time.perf_counter() - start)


def measure(file: ModelFile, arguments: argparse.Namespace) -> dict[str, float]:
    evict(file)
    rate, before, waits, fetch = direct_rate(file.shards[-1]), resident_bytes(), [], HostCache.fetch

    def timed_fetch(*given: Any) -> Any:
        start, slots = time.perf_counter(), fetch(*given)
        waits.append(time.perf_counter() - start)
        return slots

    sizes = {"expert_cache": arguments.expert_cache, "host_cache": arguments.host_cache}
    with engine_of(strata.load(file.path, arguments.backend, max_context=1024, ssd_streaming=True, **sizes)) as model:
        has_text = "tokenizer.ggml.tokens" in file.metadata
        prompt = chat_ids(file.metadata, model.tokenizer, QUESTION) if has_text else list(range(OPENING))
        tokens = model.continuation(prompt, arguments.tokens + 1, Sampling(), frozenset())
        next(tokens)
        with mock.patch.object(HostCache, "fetch", timed_fetch):
            earlier, start = model.stats, time.perf_counter()
            count = sum(1 for _ in tokens)
            seconds, read = time.perf_counter() - start, (model.stats - earlier).bytes_by_tier["disk"]
        memory = model.backend.memory
        planned = memory.taken(pinned=True).total() + model.backend.device.unified_memory * memory.taken().total()
        return {
            "Tokens a second": count / seconds,
            "MiB read for a token": read / count / MIB,
            "Milliseconds that a token waits for the disk": 1e3 * sum(waits) / count,
            "MiB read for each second of waiting": read / sum(waits) / MIB,
            "The disk's direct rate, MiB/s": rate / MIB,
            "Host memory planned, MiB": planned / MIB,
            "Growth of resident memory, MiB": (resident_bytes() - before) / MIB,
            "The file in the page cache, MiB": sum(map(cached_bytes, file.shards)) / MIB,
        }


def llama_rate(file: ModelFile, arguments: argparse.Namespace) -> float:
    """Through its mapping, and so with all the page cache that this process may have."""
    evict(file)
    with tempfile.TemporaryDirectory() as scratch:
        driver = LlamaBuild.from_arguments(arguments).compile("llama_workloads.cpp", Path(scratch))
        with llama_server(driver, file.path, "mapped", OPENING, arguments.tokens) as run:
            return run(int(parse_budget(arguments.expert_cache).amount) // MIB, "decode")["decode"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="default: a small Granite")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--expert-cache", default="4GiB")
    parser.add_argument("--host-cache", default="4GiB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=48)
    add_llama_arguments(parser, required=False)
    arguments = parser.parse_args()
    if arguments.llama_source and parse_budget(arguments.expert_cache).unit != "bytes":
        parser.error("llama.cpp needs the cache's size in bytes")
    figures: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    with ModelFile(arguments.model or default_model()) as file:
        for reads_ahead in (0, 1) * arguments.rounds:
            os.environ["STRATA_IO_PREFETCH"] = str(reads_ahead)
            for name, value in measure(file, arguments).items():
                figures[name][reads_ahead].append(value)
        print_heading("", "`STRATA_IO_PREFETCH=0`", "`=1`")
        for name, arms in figures.items():
            print_row([name, *map(spread, arms)])
        if arguments.llama_source:
            room, rates = available_bytes(), [llama_rate(file, arguments) for _ in range(arguments.rounds)]
            print(f"\nllama.cpp, with {format_size(room)} of RAM to use: {spread(rates)} tokens a second")


if __name__ == "__main__":
    main()
