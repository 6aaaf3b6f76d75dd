"""Small seeded models, written as GGUF files.

`types` maps a part of a tensor's name to a quant type; the longest part that matches wins, and "" matches all. Norms
are always F32, and so are routers unless a key names them ("ffn_gate_inp"). `metadata` and `extra_tensors` add to what
is written or replace it, None removes it, and "{arch}" in a key is filled in: see `write_gguf` for their values.

A tensor's contents depend only on its name, shape and type and the seed, so fusing or sharding changes no weight.
"""

import itertools
import zlib
from dataclasses import dataclass

import numpy as np

from strata_core.weights.reference import random_blocks
from support.gguf_files import Blocks, write_gguf
from support.reference_model import reference_logits

__all__ = ["CHAT_TEMPLATE", "SPECIAL_TOKENS", "reference_logits", "vocabulary", "write_experts", "write_model"]

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # the last three ids
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class _Weights:
    types: dict
    seed: int

    def rng(self, name):
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])

    def type_of(self, name):
        types = {"": "Q8_0", "ffn_gate_inp": "F32"} | self.types
        if "ffn_gate_inp" in name:
            types = {part: type for part, type in types.items() if "ffn_gate_inp" in part}
        return types[max((part for part in types if part in name), key=len)]

    def matrix(self, name, *shape, type=None):
        type = type or self.type_of(name)
        blocks = random_blocks(type, int(np.prod(shape[:-1])), shape[-1], self.rng(name))
        return {name: Blocks(blocks.reshape(*shape[:-1], -1), type)}

    def norm(self, name, width, gain=1.0):
        return {name: (gain * self.rng(name).uniform(0.7, 1.3, width)).astype(np.float32)}

    def experts(self, layer, experts, width, hidden, fused):
        gate, up, down, both = (f"blk.{layer}.ffn_{part}_exps.weight" for part in ("gate", "up", "down", "gate_up"))
        type = self.type_of(both) if fused else None
        tensors = self.matrix(gate, experts, width, hidden, type=type)
        tensors |= self.matrix(up, experts, width, hidden, type=type)
        if fused:
            tensors = {both: Blocks(np.concatenate([tensors[gate].data, tensors[up].data], axis=1), type)}
        return tensors | self.matrix(down, experts, hidden, width)


def vocabulary(size):
    """Tokens and merges of a byte-level BPE. A byte's id is its value; pairs of letters follow, then special tokens."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = itertools.count(256)
    tokens = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    letters = "etaoinshrdlucmfwypvbgkqjxz"
    stems = itertools.chain(["Ġ", *letters], (tokens[index] for index in itertools.count(256)))
    pairs = ((stem, letter) for stem in stems for letter in letters)
    merges = []
    for stem, letter in itertools.islice(pairs, size - 256 - len(SPECIAL_TOKENS)):
        tokens.append(stem + letter)
        merges.append(f"{stem} {letter}")
    return tokens + SPECIAL_TOKENS, merges


# With no stop token, an answer goes on until something else ends it. The usual ones would be known by their text.
ENDLESS = {
    "tokenizer.ggml.eos_token_id": None,
    "tokenizer.ggml.tokens": [*vocabulary(320)[0][:317], "<|endless|>", "<|im_start|>", "<|im_over|>"],
    "tokenizer.ggml.token_type": [1] * 317 + [4] * 3,
    "tokenizer.chat_template": CHAT_TEMPLATE.replace("<|im_end|>", "<|im_over|>"),
}


def _tokenizer_metadata(vocab):
    tokens, merges = vocabulary(vocab)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": merges or None,
        "tokenizer.ggml.bos_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def _expert_metadata(architecture, layers, hidden, expert_width, experts, top_k):
    width_key = "feed_forward_length" if architecture == "granitemoe" else "expert_feed_forward_length"
    return {
        "{arch}.block_count": layers,
        "{arch}.embedding_length": hidden,
        "{arch}." + width_key: expert_width,
        "{arch}.expert_count": experts,
        "{arch}.expert_used_count": top_k,
    }


def _write(path, architecture, keys, metadata, tensors, extra_tensors, shards):
    pairs = [*keys.items(), *(metadata or {}).items()]
    keys = {key.replace("{arch}", architecture): value for key, value in pairs}
    return write_gguf(path, architecture, keys, tensors | (extra_tensors or {}), shards)


def write_experts(
    path,
    architecture="qwen3moe",
    *,
    layers=2,
    hidden=256,
    expert_width=256,
    experts=16,
    top_k=4,
    types=None,
    fused_gate_up=False,
    shards=1,
    seed=0,
    metadata=None,
    extra_tensors=None,
):
    """Writes only the experts, under any architecture's name. Returns the path of the first shard."""
    weights = _Weights(types or {}, seed)
    tensors = {}
    for layer in range(layers):
        tensors |= weights.experts(layer, experts, expert_width, hidden, fused_gate_up)
    keys = _expert_metadata(architecture, layers, hidden, expert_width, experts, top_k)
    return _write(path, architecture, keys, metadata, tensors, extra_tensors, shards)


def write_model(
    path,
    architecture="qwen3moe",
    *,
    layers=2,
    hidden=256,
    expert_width=256,
    experts=16,
    top_k=4,
    heads=4,
    kv_heads=2,
    head_dim=64,
    vocab=320,
    types=None,
    fused_gate_up=False,
    shards=1,
    seed=0,
    metadata=None,
    extra_tensors=None,
):
    """Writes a whole qwen3moe or granitemoe model. Returns the path of the first shard."""
    granite = architecture == "granitemoe"
    weights = _Weights(types or {}, seed)
    tensors = weights.matrix("token_embd.weight", vocab, hidden) | weights.norm("output_norm.weight", hidden, 2.0)
    if not granite:  # whose output is tied to its embedding
        tensors |= weights.matrix("output.weight", vocab, hidden)
    for layer in range(layers):
        block = f"blk.{layer}."
        tensors |= weights.norm(block + "attn_norm.weight", hidden)
        tensors |= weights.matrix(block + "attn_q.weight", heads * head_dim, hidden)
        tensors |= weights.matrix(block + "attn_k.weight", kv_heads * head_dim, hidden)
        tensors |= weights.matrix(block + "attn_v.weight", kv_heads * head_dim, hidden)
        tensors |= weights.matrix(block + "attn_output.weight", hidden, heads * head_dim)
        if not granite:
            tensors |= weights.norm(block + "attn_q_norm.weight", head_dim)
            tensors |= weights.norm(block + "attn_k_norm.weight", head_dim)
        # An expert's output grows with the square of this gain, which lets the experts outweigh attention.
        tensors |= weights.norm(block + "ffn_norm.weight", hidden, 1.5)
        tensors |= weights.matrix(block + "ffn_gate_inp.weight", experts, hidden)
        tensors |= weights.experts(layer, experts, expert_width, hidden, fused_gate_up)

    keys = _expert_metadata(architecture, layers, hidden, expert_width, experts, top_k) | {
        "{arch}.context_length": 32768,
        "{arch}.feed_forward_length": expert_width if granite else 3 * hidden,
        "{arch}.attention.head_count": heads,
        "{arch}.attention.head_count_kv": kv_heads,
        "{arch}.attention.key_length": head_dim,
        "{arch}.attention.value_length": head_dim,
        "{arch}.attention.layer_norm_rms_epsilon": 1e-6,
        "{arch}.rope.freq_base": 10000.0,
    }
    if granite:
        keys |= {
            "{arch}.rope.dimension_count": head_dim,
            "{arch}.attention.scale": 0.75 * head_dim**-0.5,
            "{arch}.embedding_scale": 1.5,
            "{arch}.residual_scale": 0.6,
            "{arch}.logit_scale": 1.25,
        }
    return _write(path, architecture, keys | _tokenizer_metadata(vocab), metadata, tensors, extra_tensors, shards)


def write_dense_model(path, width=256):
    """Writes a llama model of one layer, whose MLP is all zeros."""
    shapes = {"gate": (width, 256), "up": (width, 256), "down": (256, width)}
    tensors = {f"blk.0.ffn_{name}.weight": np.zeros(shape, np.float32) for name, shape in shapes.items()}
    of_qwen = "attn_q_norm", "attn_k_norm", "ffn_gate_inp", *(f"ffn_{name}_exps" for name in shapes)
    tensors |= dict.fromkeys(f"blk.0.{name}.weight" for name in of_qwen)
    keys = {"llama.expert_count": None, "llama.expert_used_count": None, "llama.feed_forward_length": width}
    return write_model(path, "llama", layers=1, metadata=keys, extra_tensors=tensors)
