"""A model with another's widths and types, random weights, and few enough layers that two copies load in a moment."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strata_core.util.sizes import MIB
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile
from strata_core.weights.reference import random_blocks
from strata_core.weights.types import TYPES, QuantType

_LAYERS = 12  # a token then reads several times what any GPU's caches hold
_EXPERT_BYTES = 768 * MIB
_DISTINCT_ROWS = 1021  # of a matrix, which then repeat; a prime, so that no two experts are alike
_HEAD_SIZE = 128
# The blocks add about as much as the embedding holds. More would send every token to the same experts.
_NORM_WEIGHTS = {"attn_norm": 0.02, "ffn_norm": 0.2, "attn_q_norm": 1.0, "attn_k_norm": 1.0}

_Q4_K, _Q6_K = TYPES["Q4_K"], TYPES["Q6_K"]


@dataclass(frozen=True)
class Widths:
    """The sizes and weight types of a stand-in model. The defaults are those of Qwen3-30B-A3B in Q4_K_M."""

    name: str = "Qwen3-30B-A3B Q4_K_M"
    hidden: int = 2048
    expert_width: int = 768
    experts: int = 128
    top_k: int = 8
    heads: int = 32
    vocabulary: int = 151936
    dense_type: QuantType = _Q4_K
    head_type: QuantType = _Q6_K
    expert_types: tuple[tuple[QuantType, ...], ...] = ((_Q4_K, _Q4_K, _Q6_K), (_Q4_K, _Q4_K, _Q4_K))  # by layer

    @classmethod
    def of(cls, file: ModelFile) -> "Widths":
        """Reads the widths from a file of any architecture. Its attention becomes plain heads of about that width."""
        experts, dense = find_experts(file), Counter[QuantType]()
        layers = [tuple(part.type for part in layer.parts) for layer in experts.layers.values()]
        query_rows = experts.hidden
        for name, tensor in file.tensors.items():
            if name.startswith("blk.") and len(tensor.shape) == 2 and tensor.shape[1] == experts.hidden:
                dense[tensor.type] += tensor.shape[0]
                query_rows = tensor.shape[0] if name.endswith(".attn_q.weight") else query_rows
        dense_type = dense.most_common(1)[0][0] if dense else layers[0][0]
        head = file.tensors.get("output.weight") or file.tensors.get("token_embd.weight")
        return cls(
            file.path.name,
            experts.hidden,
            experts.width,
            experts.count,
            experts.top_k or min(experts.count, cls.top_k),
            2 * max(1, query_rows // (2 * _HEAD_SIZE)),  # so that their width is whole blocks of any type
            head.shape[0] if head else _DISTINCT_ROWS,
            dense_type,
            head.type if head else dense_type,
            tuple(layers[index * len(layers) // _LAYERS] for index in range(_LAYERS)),
        )

    @property
    def types(self) -> list[QuantType]:
        experts = (kind for layer in self.expert_types for kind in layer)
        return list(dict.fromkeys([self.dense_type, self.head_type, *experts, TYPES["F32"]]))


def write_stand_in(widths: Widths, path: Path) -> None:
    import gguf  # slow, and every command imports this module

    rng, hidden, inner = np.random.default_rng(0), widths.hidden, widths.expert_width
    expert_bytes = 3 * inner * hidden * max(k.block_bytes / k.block_weights for k in widths.expert_types[0])
    experts = min(widths.experts, max(2 * widths.top_k, int(_EXPERT_BYTES / expert_bytes / _LAYERS)))
    layers = min(_LAYERS, max(2, int(_EXPERT_BYTES / expert_bytes / experts)))  # fewer only for very wide experts
    kv_heads = widths.heads // 8 if widths.heads % 8 == 0 else 2
    out = gguf.GGUFWriter(path, "qwen3moe")
    out.add_block_count(layers)
    out.add_embedding_length(hidden)
    out.add_head_count(widths.heads)
    out.add_head_count_kv(kv_heads)
    out.add_key_length(_HEAD_SIZE)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_expert_count(experts)
    out.add_expert_used_count(widths.top_k)

    matrices: dict[str, tuple[QuantType, tuple[int, ...]]] = {
        "token_embd": (widths.head_type, (widths.vocabulary, hidden))
    }
    norms = {"output_norm": np.ones(hidden, np.float32)}
    for layer in range(layers):
        gate, up, down = widths.expert_types[layer % len(widths.expert_types)]
        own = {
            "attn_q": (widths.dense_type, (widths.heads * _HEAD_SIZE, hidden)),
            "attn_k": (widths.dense_type, (kv_heads * _HEAD_SIZE, hidden)),
            "attn_v": (widths.dense_type, (kv_heads * _HEAD_SIZE, hidden)),
            "attn_output": (widths.dense_type, (hidden, widths.heads * _HEAD_SIZE)),
            "ffn_gate_inp": (TYPES["F32"], (experts, hidden)),
            "ffn_gate_exps": (gate, (experts, inner, hidden)),
            "ffn_up_exps": (up, (experts, inner, hidden)),
            "ffn_down_exps": (down, (experts, hidden, inner)),
        }
        matrices |= {f"blk.{layer}.{name}": matrix for name, matrix in own.items()}
        for name, weight in _NORM_WEIGHTS.items():
            norms[f"blk.{layer}.{name}"] = np.full(hidden if weight < 1 else _HEAD_SIZE, weight, np.float32)

    for name, vector in norms.items():
        out.add_tensor_info(f"{name}.weight", vector.shape, vector.dtype, vector.nbytes)
    for name, (kind, (*rows, columns)) in matrices.items():
        shape, raw = (*rows, kind.row_bytes(columns)), gguf.GGMLQuantizationType(kind.id)
        out.add_tensor_info(f"{name}.weight", shape, np.dtype(np.uint8), int(np.prod(shape)), raw)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for vector in norms.values():
        out.write_tensor_data(vector)
    for kind, (*rows, columns) in matrices.values():
        count = int(np.prod(rows))
        blocks = random_blocks(kind, min(count, _DISTINCT_ROWS), columns, rng)
        out.write_tensor_data(np.resize(blocks, (count, blocks.shape[1])))
    out.close()
