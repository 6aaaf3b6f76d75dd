"""Compare a Transformers model on cached experts with the same model on its own, set to the file's dequantised weights.

It reports where their greedy texts part, and each one's speed. On a GPU it adds the memory in use.
"""

import argparse
import gc
import statistics
import time
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from strata_core.convert import DEFAULT_MODEL, default_model
from strata_core.torch import from_pretrained
from strata_core.torch.belonging import layer_of
from strata_core.util.sizes import format_size

QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list.", "What is 17 times 23? Explain."]


@torch.no_grad()
def with_own_experts(checkpoint: str, path: Path, options: dict[str, Any]) -> Any:
    """The file is in one piece, with gate and up apart. Biases are the checkpoint's."""
    model: Any = AutoModelForCausalLM.from_pretrained(checkpoint, **options)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, module in model.named_modules():
        if hasattr(module, "_apply_gate"):
            found = (tensors[f"blk.{layer_of(name)[0]}.ffn_{part}_exps.weight"] for part in ("gate", "up", "down"))
            gate, up, down = (torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in found)
            both = torch.cat([gate, up], 1) if module.is_concatenated else torch.stack([gate, up], 2).flatten(1, 2)
            for parameter, values in ((module.gate_up_proj, both), (module.down_proj, down)):
                parameter.copy_(values.mT if module.is_transposed else values)
    return model


def answer(name: str, model: Any, prompts: list[Tensor], tokens: int) -> list[tuple[Tensor, Tensor]]:
    """Returns, for each prompt, the new ids and the logits that chose them. The speed includes reading the prompt."""
    model.generate(prompts[0].to(model.device), max_new_tokens=3, do_sample=False)  # compiles and records
    answers, speeds = [], []
    for prompt in prompts:
        start = time.perf_counter()
        made = model.generate(
            prompt.to(model.device),
            max_new_tokens=tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = made.sequences[0, prompt.shape[1] :].cpu()  # which waits for the device
        speeds.append(len(ids) / (time.perf_counter() - start))
        answers.append((ids, torch.cat(made.logits).float().cpu()))
    memory = ""
    if model.device.type == "cuda":  # the driver's count, since PyTorch's leaves out the cache
        free, total = torch.cuda.mem_get_info()
        memory = f", {format_size(total - free)} of VRAM in use"
    print(f"{name}: {statistics.median(speeds):.1f} tokens/s on {model.device}{memory}")
    return answers


def compare(tokenizer: Any, ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor]) -> None:
    (our_ids, our_logits), (their_ids, their_logits) = ours, theirs
    same = next((i for i, (a, b) in enumerate(zip(our_ids, their_ids, strict=False)) if a != b), len(their_ids))
    expected, found = (logits[: same + 1].log_softmax(-1) for logits in (their_logits, our_logits))
    divergence = (expected.exp() * (expected - found)).sum(-1).mean()
    print(f"  {same} of {len(their_ids)} tokens are the same, mean KL {divergence:.5f}")
    print(f"  {tokenizer.decode(their_ids[:same])!r}")
    if same < len(their_ids):
        for token in (their_ids[same], our_ids[same]):
            own, cached = expected[same, token].exp(), found[same, token].exp()
            print(f"  then {tokenizer.decode(token)!r}: probability {own:.3f} on its own experts, {cached:.3f} on ours")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default=DEFAULT_MODEL)
    parser.add_argument("--experts", type=Path, help="a GGUF file of the checkpoint; the default is granite's")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--expert-cache", default="25%")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    checkpoint, path = arguments.checkpoint, arguments.experts or default_model()
    options = {"dtype": arguments.dtype, "device_map": "cuda" if torch.cuda.is_available() else None}

    tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint, clean_up_tokenization_spaces=False)
    chats = ([{"role": "system", "content": "Be helpful."}, {"role": "user", "content": text}] for text in QUESTIONS)
    prompts = [
        tokenizer.apply_chat_template(c, add_generation_prompt=True, return_tensors="pt").input_ids for c in chats
    ]

    model = from_pretrained(checkpoint, path, arguments.backend, arguments.expert_cache, **options)
    with model.strata_experts:
        ours = answer(f"cached experts ({arguments.expert_cache})", model, prompts, arguments.tokens)
    del model
    gc.collect()
    torch.cuda.empty_cache()
    theirs = answer("its own experts", with_own_experts(checkpoint, path, options), prompts, arguments.tokens)

    for question, *both in zip(QUESTIONS, ours, theirs, strict=True):
        print(question)
        compare(tokenizer, *both)


if __name__ == "__main__":
    main()
