"""Write a timing model with Qwen3.8-Flash-Next's layer shapes and Q2_0 experts, and a small table of n-grams.

It works as trace_model.py's does, from a trace of 8 experts in 128, since none of this model is to be had. Each
recorded expert becomes four, and a random code in each token's embedding picks 10 of the 32 that stand for its recorded
8. So routing keeps the trace's popular experts and its runs, and is otherwise even.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from trace_model import EMBEDDING_RMS, NAMING, POOL, STEPS, RandomBlocks, Type, half_bytes, unit_rows

from strata_core.util.writing import published

LAYERS, HIDDEN, VOCABULARY, STREAMS, RANK = 48, 2560, 248320, 4, 320
EXPERTS, TOP_K, WIDTH = 512, 10, 640
HEADS, KV_HEADS, HEAD_SIZE, INDEX_HEADS, INDEX_SIZE = 24, 2, 256, 4, 128
DELTA_HEADS, DELTA_KEY_HEADS, DELTA_SIZE, TAPS = 48, 16, 128, 4
NGRAM_LAYER, NGRAM_HEADS, NGRAM_ROWS = 1, 16, 10007  # the released table has 20 million rows to a head
Q2_0 = 42  # which the gguf package does not know
RECORDED_LAYERS = 15  # an embedding has room for the choices of this many; later layers take them again
JITTER = 0.25  # of a router's logits, in which a recorded choice counts for 2


def attends(layer: int) -> bool:
    return layer % 4 == 3


def add_metadata(out: gguf.GGUFWriter, layers: int) -> None:
    sizes = {
        "": {
            "block_count": layers,
            "context_length": 262144,
            "vocab_size": VOCABULARY,
            "embedding_length": HIDDEN,
            "embedding_length_per_layer_input": HIDDEN // NGRAM_HEADS,
            "expert_count": EXPERTS,
            "expert_used_count": TOP_K,
            "expert_feed_forward_length": WIDTH,
            "expert_shared_feed_forward_length": WIDTH,
            "full_attention_interval": 4,
        },
        "attention.": {"head_count": HEADS, "head_count_kv": KV_HEADS},
        "attention.indexer.": {"head_count": INDEX_HEADS, "key_length": INDEX_SIZE, "top_k": 2048},
        "hyper_connection.": {"count": STREAMS, "low_rank": RANK},
        "ple.": {"ngram_size": 3, "heads_per_ngram": NGRAM_HEADS // 2, "conv_kernel": TAPS, "eos_token_id": 248044},
        "ssm.": {
            "conv_kernel": TAPS,
            "state_size": DELTA_SIZE,
            "group_count": DELTA_KEY_HEADS,
            "time_step_rank": DELTA_HEADS,
            "inner_size": DELTA_HEADS * DELTA_SIZE,
        },
    }
    for prefix, values in sizes.items():
        for key, value in values.items():
            out.add_uint32(f"qwen4exp.{prefix}{key}", value)
    out.add_key_length(HEAD_SIZE)
    out.add_value_length(HEAD_SIZE)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_rope_freq_base(1e7)
    out.add_rope_dimension_count(HEAD_SIZE // 4)
    out.add_array("qwen4exp.rope.dimension_sections", [11, 11, 10, 0])
    out.add_array("qwen4exp.attention.compress_ratios", [4 * attends(layer) for layer in range(layers)])
    out.add_array("qwen4exp.ple.layers", [NGRAM_LAYER])
    for key, longs in (
        ("layer_multipliers", [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071]),
        ("head_offsets", [head * NGRAM_ROWS for head in range(NGRAM_HEADS)]),
        ("head_vocab_sizes", [NGRAM_ROWS] * NGRAM_HEADS),
    ):
        out.add_key_value(f"qwen4exp.ple.{key}", longs, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
    out.add_tokenizer_model("no_vocab")


class Tensors:
    """Large matrices are Q4_K, small ones BF16, and those whose rows hold no whole K block are Q8_0."""

    def __init__(self, out: gguf.GGUFWriter, rng: np.random.Generator) -> None:
        self._out, self._rng, self.blocks = out, rng, RandomBlocks(rng)
        self._normal = rng.standard_normal(NGRAM_HEADS * NGRAM_ROWS * HIDDEN // NGRAM_HEADS, np.float32)
        count = EXPERTS * WIDTH * HIDDEN // 64 + POOL
        self._q2 = np.frombuffer(bytearray(rng.bytes(18 * count)), np.uint8).reshape(count, 18)
        # Codes run from -1 to 2. With scales of one sign, the experts' outputs would add up and drown the embedding.
        self._q2[::2, :2], self._q2[1::2, :2] = half_bytes(0.01), half_bytes(-0.01)

    def constant(self, name: str, value: float, *shape: int) -> None:
        self._out.add_tensor(name, np.full(shape, value, np.float32))

    def large(self, name: str, rows: int, columns: int = HIDDEN) -> None:
        self._out.add_tensor(f"{name}.weight", self.blocks.take(Type.Q4_K, rows, columns), raw_dtype=Type.Q4_K)

    def small(self, name: str, *shape: int, kind: Type = Type.BF16, gain: float = 1.0) -> None:
        start = int(self._rng.integers(len(self._normal) - math.prod(shape) + 1))
        values = self._normal[start:][: math.prod(shape)].reshape(shape) * np.float32(gain / math.sqrt(shape[-1]))
        stored = (values.view(np.uint32) >> 16).astype(np.uint16) if kind == Type.BF16 else gguf.quantize(values, kind)
        self._out.add_tensor(f"{name}.weight", stored, raw_dtype=kind)

    def experts(self, name: str, rows: int, columns: int) -> None:
        blocks: Any = self._q2[self._rng.integers(POOL) :][: EXPERTS * rows * columns // 64].view(np.int8)
        self._out.add_tensor(f"{name}.weight", blocks, (EXPERTS, rows, columns), Q2_0)  # type: ignore[arg-type]

    def hyper_connection(self, prefix: str, injects: bool) -> None:
        """Its types are those of published files. Its gates stay near a half, so that it reads the embedding."""
        self.constant(f"{prefix}_norm.weight", 2, STREAMS * HIDDEN)
        self.small(f"{prefix}_down", RANK, STREAMS * HIDDEN, kind=Type.Q8_0)
        self.small(f"{prefix}_up", STREAMS * HIDDEN, RANK, kind=Type.Q8_0, gain=0.02)
        if injects:
            self.small(f"{prefix}_inject", STREAMS, STREAMS * HIDDEN, kind=Type.F32)

    def attention(self, prefix: str) -> None:
        for name, heads in ("q", 2 * HEADS), ("k", KV_HEADS), ("v", KV_HEADS):
            self.large(f"{prefix}attn_{name}", heads * HEAD_SIZE)
        self.large(f"{prefix}attn_output", HIDDEN, HEADS * HEAD_SIZE)
        for name, heads in ("q", INDEX_HEADS), ("k", 1):
            self.constant(f"{prefix}attn_{name}_norm.weight", 1, HEAD_SIZE)
            self.constant(f"{prefix}indexer.{name}_norm.weight", 1, INDEX_SIZE)
            self.small(f"{prefix}indexer.{name}_proj", heads * INDEX_SIZE, HIDDEN)

    def delta_net(self, prefix: str) -> None:
        inner, channels = DELTA_HEADS * DELTA_SIZE, (2 * DELTA_KEY_HEADS + DELTA_HEADS) * DELTA_SIZE
        self.large(f"{prefix}attn_qkv_gate", channels + inner)
        self.large(f"{prefix}ssm_out", HIDDEN, inner)
        self.small(f"{prefix}ssm_beta_alpha", 2 * DELTA_HEADS, HIDDEN)
        self.small(f"{prefix}ssm_conv1d", channels, TAPS, kind=Type.F32)
        self.constant(f"{prefix}ssm_a", -0.1, DELTA_HEADS)
        self.constant(f"{prefix}ssm_dt.bias", 0, DELTA_HEADS)
        self.constant(f"{prefix}ssm_norm.weight", 1, DELTA_SIZE)

    def ngrams(self, prefix: str) -> None:
        self.small("per_layer_token_embd", NGRAM_HEADS * NGRAM_ROWS, HIDDEN // NGRAM_HEADS, kind=Type.Q8_0)
        self.large(f"{prefix}ple_key", STREAMS * HIDDEN)
        self.large(f"{prefix}ple_value", HIDDEN)
        self.small(f"{prefix}ple_conv1d", STREAMS * HIDDEN, TAPS, kind=Type.F32)
        for name in "key", "query", "conv":
            self.constant(f"{prefix}ple_norm_{name}.weight", 1, STREAMS * HIDDEN)

    def mixture(self, prefix: str, router: NDArray[np.float32]) -> None:
        self._out.add_tensor(f"{prefix}ffn_gate_inp.weight", router)
        self.small(f"{prefix}ffn_gate_inp_shexp", HIDDEN, kind=Type.F32)
        for name in "gate", "up":
            self.large(f"{prefix}ffn_{name}_shexp", WIDTH)
            self.experts(f"{prefix}ffn_{name}_exps", WIDTH, HIDDEN)
        self.small(f"{prefix}ffn_down_shexp", HIDDEN, WIDTH, kind=Type.Q8_0)
        self.experts(f"{prefix}ffn_down_exps", HIDDEN, WIDTH)


def add_tensors(out: gguf.GGUFWriter, trace: NDArray[Any], recorded_experts: int, layers: int) -> NDArray[np.int64]:
    """Returns how often each layer's router chooses each expert."""
    rng = np.random.default_rng(0)
    tensors = Tensors(out, rng)

    head = tensors.blocks.take(Type.Q6_K, VOCABULARY, HIDDEN).copy()
    head[:, 192:200], head[:, 200:208], head[:, 208:210] = 64, 0, half_bytes(1e-3)
    successors = gguf.dequantize(head[1 : STEPS + 1, :210], Type.Q6_K)[:, :NAMING]
    chosen = np.zeros((*trace.shape[:2], recorded_experts), np.float32)
    np.put_along_axis(chosen, trace.astype(np.int64), 4.0, axis=2)  # which makes its mean square 1
    codes = chosen.reshape(STEPS, -1)
    spare = HIDDEN - NAMING - codes.shape[1]
    embedding = np.hstack([unit_rows(successors), codes, rng.standard_normal((STEPS, spare), np.float32)])
    table = np.resize(gguf.quantize(embedding * EMBEDDING_RMS, Type.Q8_0), (VOCABULARY, HIDDEN // 32 * 34))
    out.add_tensor("token_embd.weight", table, raw_dtype=Type.Q8_0)
    out.add_tensor("output.weight", head, raw_dtype=Type.Q6_K)
    tensors.hyper_connection("output_hc", injects=False)

    uses = []
    for layer in range(layers):
        prefix, jitter = f"blk.{layer}.", rng.standard_normal((EXPERTS, spare)) * JITTER / math.sqrt(spare)
        router = np.pad(jitter.astype(np.float32), ((0, 0), (HIDDEN - spare, 0)))
        experts = np.arange(EXPERTS)
        router[experts, NAMING + layer % trace.shape[1] * recorded_experts + experts % recorded_experts] = 0.5
        for half in "attn", "ffn":
            tensors.hyper_connection(f"{prefix}hc_{half}", injects=True)
        if layer == NGRAM_LAYER:
            tensors.ngrams(prefix)
        (tensors.attention if attends(layer) else tensors.delta_net)(prefix)
        tensors.mixture(prefix, router)
        best = np.argpartition(embedding @ router.T, -TOP_K)[:, -TOP_K:]
        uses.append(np.bincount(best.ravel(), minlength=EXPERTS))
    return np.array(uses)


def write_flash_next_model(trace_path: Path, path: Path, layers: int = LAYERS) -> None:
    recorded = np.load(trace_path)
    trace = np.resize(recorded["experts"], (STEPS, *recorded["experts"].shape[1:]))
    with published(path) as draft:
        out = gguf.GGUFWriter(draft, "qwen4exp")
        add_metadata(out, layers)
        kept = np.linspace(0, trace.shape[1], min(layers, RECORDED_LAYERS), endpoint=False, dtype=int)
        uses = add_tensors(out, trace[:, kept], int(recorded["n_experts"]), layers)
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()
        out.close()
    busiest = np.sort(uses)[:, -EXPERTS // 5 :].sum() / uses.sum()
    print(
        f"{path}: {(uses > 0).mean():.1%} of its experts are used, and the busiest fifth take {busiest:.1%} of choices"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--layers", type=int, choices=range(4, LAYERS + 1, 4), default=LAYERS, help="0.77 GB each")
    arguments = parser.parse_args()
    write_flash_next_model(arguments.trace, arguments.model, arguments.layers)
