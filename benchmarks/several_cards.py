"""ESTIMATE decode and prefill on 1, 2 and 3 cards, for Qwen3-30B-A3B's shapes. It needs no GPU, and times nothing.

The memory plan is the real one, from a dry run, and each stage's misses come from replaying a recorded trace through
the real cache policy. The times are a model:

- A token runs the stages in turn. It takes its launches, its weights' reads, a handover between stages, and its misses
  over PCIe. The CPU takes no share.
- A stage's part of a prefill chunk takes its arithmetic or the fetch of all its missing experts, whichever is longer.
  The stages work on successive chunks at once, so the slowest sets the pace.

A trace is an .npz file with `experts` [tokens, 48, 8].
"""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
from numpy.typing import NDArray
from trace_model import HEAD_SIZE, HEADS, HIDDEN, KV_HEADS, VOCABULARY, WIDTH, Type

from strata_core.engine.pipeline import plan_stages
from strata_core.engine.request import parse_request
from strata_core.engine.stage import Stage
from strata_core.engine.stage_plan import StagePlan
from strata_core.engine.stage_queue import LocalCaller
from strata_core.experts.profiles.policy_replay import policy_misses
from strata_core.models.architectures import read_network
from strata_core.runtime.dry_run import dry_run_backend
from strata_core.weights.gguf_file import ModelFile

LAYERS, EXPERTS, TOP_K, PROMPT = 48, 128, 8, 32768
RAM = 128 << 30
WARM_UP = 512  # the trace's first tokens only fill the cache


def write_header(path: Path, kind: Type) -> None:
    """Writes a sparse file, all of whose weights are zero."""
    writer = gguf.GGUFWriter(path, "qwen3moe")
    sizes = {"block_count": LAYERS, "embedding_length": HIDDEN, "context_length": PROMPT}
    sizes |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "attention.key_length": HEAD_SIZE}
    for key, size in (sizes | {"expert_count": EXPERTS, "expert_used_count": TOP_K}).items():
        writer.add_uint32(f"qwen3moe.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    block: dict[str, tuple[int, ...]] = {
        "attn_norm": (HIDDEN,),
        "ffn_norm": (HIDDEN,),
        "ffn_gate_inp": (EXPERTS, HIDDEN),
    }
    block |= {"attn_q": (queries, HIDDEN), "attn_k": (keys, HIDDEN), "attn_v": (keys, HIDDEN)}
    block |= {"attn_output": (HIDDEN, queries), "attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)}
    block |= {f"ffn_{name}_exps": (EXPERTS, WIDTH, HIDDEN) for name in ("gate", "up")}
    block |= {"ffn_down_exps": (EXPERTS, HIDDEN, WIDTH)}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in block.items()}
    shapes |= {"token_embd": (VOCABULARY, HIDDEN), "output": (VOCABULARY, HIDDEN), "output_norm": (HIDDEN,)}
    total = 0
    for name, shape in shapes.items():
        own = Type.F32 if len(shape) == 1 or name.endswith("gate_inp") else kind
        nbytes = int(np.prod(gguf.quant_shape_to_byte_shape(shape, own)))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), nbytes, own)
        total += nbytes + writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + total)


def plans_for(file: ModelFile, cards: int, vram: int) -> list[StagePlan]:
    with ExitStack() as stack:
        backends = [stack.enter_context(dry_run_backend("sm_89", vram, RAM, index)) for index in range(cards)]
        stages = [LocalCaller(Stage(backend, read_network(file))) for backend in backends]
        return plan_stages(stages, read_network(file), parse_request(), None, drafts=False)


def estimate(file: ModelFile, plans: list[StagePlan], trace: NDArray[np.integer], given: argparse.Namespace) -> str:
    """Returns a row of the table. `trace` is [layers, tokens, top_k]."""
    network = read_network(file)
    assert network.experts
    expert_bytes, pcie = network.experts.layers[0].nbytes, given.pcie * 1e9
    chunk, misses, chunk_seconds = min(plan.memory.chunk for plan in plans), 0.0, []
    for plan in plans:
        cache, layers = plan.memory.cache, plan.layers
        if not cache.is_complete:
            own = trace[layers.start : layers.stop]
            in_all, warming = (policy_misses(ids, EXPERTS, cache.slots) for ids in (own, own[:, :WARM_UP]))
            misses += (in_all - warming) / (trace.shape[1] - WARM_UP)
        # Halfway through the prompt, the KV cache has half of the slots that it will take.
        lent = max(0, plan.most_bytes(PROMPT // 2) - plan.context.own_pages * plan.context.page_bytes)
        fetched = (cache.experts - cache.slots) * expert_bytes + lent
        chunk_seconds.append(max(chunk / given.prefill * len(layers) / LAYERS, fetched / pcie))
    read = sum(weight.data.nbytes for weight in network.weights.resident) + LAYERS * TOP_K * expert_bytes
    token_seconds = (given.launches + given.handover * (len(plans) - 1)) / 1e3
    token_seconds += read / (given.bandwidth * 1e9) + misses * expert_bytes / pcie
    prompt_seconds = sum(chunk_seconds) + (PROMPT / chunk - 1) * max(chunk_seconds)
    cached = sum(plan.memory.cache.slots for plan in plans) / (LAYERS * EXPERTS)
    return f"{len(plans)} | {cached:.0%} | {misses:.1f} | {1 / token_seconds:.0f} | {PROMPT / prompt_seconds:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--types", nargs="+", default=["Q4_K", "Q8_0", "BF16"])
    for name, default, meaning in (
        ("vram", 15.0, "GiB free on each card"),
        ("pcie", 25.0, "GB/s of each card's link, here PCIe 4.0 x16"),
        ("bandwidth", 600.0, "GB/s of its memory"),
        ("prefill", 3100.0, "tokens a second that it computes of a long prompt, here a quarter of an H100's"),
        ("launches", 1.8, "ms of a token apart from its reads, here an H100's without overlapped launches"),
        ("handover", 0.05, "ms from one stage to the next, as stages.py measures on an H100"),
    ):
        parser.add_argument(f"--{name}", type=float, default=default, help=f"{meaning} ({default:g})")
    arguments = parser.parse_args()
    with np.load(arguments.trace) as recorded:
        trace = recorded["experts"].transpose(1, 0, 2)
    print(
        "| Weights | Cards | Experts cached | Misses a token | Decode, tok/s (estimate) | Prefill, tok/s (estimate) |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name in arguments.types:
        with TemporaryDirectory() as folder:
            write_header(path := Path(folder) / "model.gguf", gguf.GGMLQuantizationType[name])
            with ModelFile(path) as file:
                for cards in 1, 2, 3:
                    row = estimate(file, plans_for(file, cards, int(arguments.vram * 2**30)), trace, arguments)
                    print(f"| {name}, {path.stat().st_size / 2**30:.0f} GiB | {row}", flush=True)


if __name__ == "__main__":
    main()
