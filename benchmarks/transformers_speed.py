"""Speed and VRAM of a Transformers model on cached experts and on its own, at the size of a timing model.

The file comes from trace_model.py. The model takes its embeddings, routers and head, so both sides decode the same
tokens with the trace's routing. Other weights are random and small, Transformers' own bfloat16 experts among them:
on an H100 those take 54 GiB. transformers_experts.py compares the answers of a real model.
"""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from trace_model import HEAD_SIZE, HEADS, KV_HEADS, STEPS

from strata_core.torch import from_pretrained
from strata_core.util.sizes import format_size
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile
from strata_core.weights.reference import dequantise

PROMPT, REQUESTS = 158, 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def with_own_experts(file: ModelFile) -> Any:
    experts, auto = find_experts(file), transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=file.tensor("output.weight").shape[0],
        hidden_size=experts.hidden,
        moe_intermediate_size=experts.width,
        num_hidden_layers=len(experts.layers),
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_SIZE,
        num_experts=experts.count,
        num_experts_per_tok=experts.top_k,
        norm_topk_prob=True,
        initializer_range=1e-3,
    )
    with torch.device(DEVICE):
        model: Any = auto.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
    taken = {"token_embd": model.model.embed_tokens, "output": model.lm_head}
    taken |= {f"blk.{number}.ffn_gate_inp": layer.mlp.gate for number, layer in enumerate(model.model.layers)}
    for name, module in taken.items():
        tensor = file.tensor(f"{name}.weight")
        module.weight[:STEPS] = torch.tensor(dequantise(tensor.data[:STEPS], tensor.type))
    return model


class Clock:
    """A streamer, which is handed the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def request(model: Any, first: int, tokens: int) -> tuple[float, float]:
    """Milliseconds to the first token, and tokens a second after it."""
    prompt, clock = torch.arange(first, first + PROMPT, device=DEVICE)[None], Clock()
    ids = model.generate(prompt, max_new_tokens=1 + tokens, do_sample=False, streamer=clock)[0].tolist()
    if ids != list(range(first, first + PROMPT + 1 + tokens)):
        print("decoding left the trace, so this routing is not the recorded one")
    start, prompted, *_, end = clock.times
    return 1e3 * (prompted - start), tokens / (end - prompted)


def measure(name: str, model: Any, tokens: int) -> None:
    request(model, 0, tokens)  # compiles, records, and fills the cache
    timings = [request(model, 1000 * (1 + index), tokens) for index in range(REQUESTS)]
    wait, speed = map(statistics.median, zip(*timings, strict=True))
    line = f"{name}: {speed:.1f} tokens/s, the first after {wait:.0f} ms"
    if DEVICE == "cuda":  # the driver's count, since PyTorch's leaves out the cache
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        line += f", {format_size(total - free)} of VRAM in use"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--caches", nargs="+", default=["25%"])
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as checkpoint:
        with ModelFile(arguments.model) as file:
            model = with_own_experts(file)
        measure(f"Transformers {transformers.__version__}'s own experts", model, arguments.tokens)
        for layer in model.model.layers:
            del layer.mlp.experts
        model.save_pretrained(checkpoint)
        for cache in arguments.caches:
            model = layer = None
            gc.collect()
            torch.cuda.empty_cache()
            given = checkpoint, arguments.model, arguments.backend, cache
            model = from_pretrained(*given, device_map=DEVICE, use_kernels=False)  # the other side downloads none
            with model.strata_experts as experts:
                measure(f"cached experts ({cache})", model, arguments.tokens)
                print(f"  {experts.stats.hit_rate:.1%} hits, counting prompts and the cold start")


if __name__ == "__main__":
    main()
