"""A long prompt through `open_experts` at DeepSeek-V4-Flash's expert sizes, on a GPU with little memory left free.

The weights are random, and each layer's routing is drawn from a Zipf law. It needs PyTorch.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
import torch
from figures import print_heading, print_row

import strata_core as strata
from strata_core.util.sizes import GIB
from strata_core.weights.reference import random_blocks
from strata_core.weights.types import TYPES

LAYERS, EXPERTS, TOP_K, HIDDEN, WIDTH = 43, 256, 6, 4096, 2048
PARTS = {"gate": ("IQ2_XXS", WIDTH, HIDDEN), "up": ("IQ2_XXS", WIDTH, HIDDEN), "down": ("Q2_K", HIDDEN, WIDTH)}
LAYER_BYTES = EXPERTS * sum(rows * TYPES[name].row_bytes(columns) for name, rows, columns in PARTS.values())


def write_experts(path: Path, layers: int) -> None:
    out, rng = gguf.GGUFWriter(path, "deepseek4"), np.random.default_rng(0)
    out.add_block_count(layers)
    out.add_expert_used_count(TOP_K)
    out.add_array("deepseek4.swiglu_clamp_exp", [10.0] * layers)
    for part, (name, rows, columns) in PARTS.items():
        some = random_blocks(TYPES[name], 1021, columns, rng)  # a prime, so that neighbouring experts differ
        blocks = np.resize(some, (EXPERTS * rows + layers, some.shape[1]))
        for layer in range(layers):
            tensor = blocks[layer : layer + EXPERTS * rows].reshape(EXPERTS, rows, -1)
            out.add_tensor(f"blk.{layer}.ffn_{part}_exps.weight", tensor, raw_dtype=gguf.GGMLQuantizationType[name])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help=f"default: as many of the {LAYERS} as the temporary folder takes")
    parser.add_argument("--tokens", type=int, default=12422)
    parser.add_argument("--free", type=float, default=8, help="GiB of VRAM to leave")
    parser.add_argument("--slots", type=int, nargs="+", default=[256, 512, 1024, 2048])
    parser.add_argument("--ssd-streaming", action="store_true")
    arguments = parser.parse_args()
    layers = arguments.layers or min(LAYERS, (shutil.disk_usage(tempfile.gettempdir()).free - 4 * GIB) // LAYER_BYTES)

    torch.manual_seed(0)
    tokens, popularity = arguments.tokens, 1 / torch.arange(8.0, EXPERTS + 8, device="cuda")
    ids = [torch.multinomial(popularity[torch.randperm(EXPERTS)].expand(tokens, -1), TOP_K) for _ in range(layers)]
    x, weights = torch.randn(tokens, HIDDEN, device="cuda"), torch.full((tokens, TOP_K), 1 / TOP_K, device="cuda")
    torch.empty_like(x).norm()  # PyTorch keeps the room for a result, and loads the kernel
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - int(arguments.free * GIB), dtype=torch.uint8, device="cuda")

    with tempfile.TemporaryDirectory() as scratch:
        write_experts(path := Path(scratch, "experts.gguf"), layers)
        print(f"{layers} layers, {torch.cuda.mem_get_info()[0] / GIB:.2f} GiB free\n")
        print_heading("Slots", "Chunk", "Hits", "Misses", "Tokens a second", "Sum of norms", labels=0)
        for slots in arguments.slots:
            try:
                experts = strata.open_experts(path, expert_cache=slots, ssd_streaming=arguments.ssd_streaming)
            except strata.StrataError as error:
                print_row([f"{slots:,}", f"refused: {error}"])
                continue
            with experts:
                start = time.perf_counter()
                norms = sum(float(experts(layer, x, ids[layer], weights).norm()) for layer in range(layers))
                rate, stats = tokens / (time.perf_counter() - start), experts.stats
                figures = slots, experts._memory.plan.chunk, stats.hits, stats.misses, round(rate)
            print_row([*(f"{figure:,}" for figure in figures), f"{norms:.6g}"])
    del ballast


if __name__ == "__main__":
    main()
