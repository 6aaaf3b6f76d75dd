"""The forward pass of qwen3moe and granitemoe in NumPy, over the gguf package's reader and dequantiser.

It shares no code with the product, and test_convert.py holds it to Transformers. That reader cannot open Q2_0.
"""

import re
from pathlib import Path

import gguf
import numpy as np


def reference_logits(path, ids, dtype=np.float64):
    """Returns logits as [len(ids), vocab], from an empty context."""
    return ReferenceModel(path, dtype).logits(ids)


def softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


class ReferenceModel:
    """Weights are dequantised as they are used. After `logits`, `routing_margins` [layers, T] holds the gap between
    the router's logits for the last expert chosen and the first left out: where it is small, rounding may swap them.
    """

    def __init__(self, path, dtype=np.float64):
        path = Path(path)
        pattern = re.sub(r"-\d{5}-of-(\d{5})\.gguf$", r"-?????-of-\1.gguf", path.name)
        readers = [gguf.GGUFReader(shard) for shard in sorted(path.parent.glob(pattern))]
        self.fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.architecture = self.fields["general.architecture"].contents()
        self.dtype = dtype
        self.routing_margins, self.router_logits = [], []

    def setting(self, key, default=None):
        field = self.fields.get(f"{self.architecture}.{key}")
        return default if field is None else field.contents()

    def weight(self, name, index=...):
        tensor = self.tensors[f"{name}.weight"]
        return gguf.dequantize(np.asarray(tensor.data[index]), tensor.tensor_type).astype(self.dtype, copy=False)

    def logits(self, ids, routing=None):
        self.routing_margins, self.router_logits = [], []
        residual_scale = self.setting("residual_scale", 1.0)
        x = self.weight("token_embd", np.asarray(ids)) * self.setting("embedding_scale", 1.0)
        for layer in range(self.setting("block_count")):
            block = f"blk.{layer}."
            x = x + residual_scale * self.attention(block, self.norm(block + "attn_norm", x))
            chosen = None if routing is None else routing[layer]
            x = x + residual_scale * self.mixture(block, self.norm(block + "ffn_norm", x), chosen)
        self.routing_margins = np.array(self.routing_margins)
        output = self.weight("output" if "output.weight" in self.tensors else "token_embd")
        return self.norm("output_norm", x) @ output.T / self.setting("logit_scale", 1.0)

    def norm(self, name, x):
        epsilon = self.setting("attention.layer_norm_rms_epsilon")
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * self.weight(name)

    def rotate(self, x):
        """x is [T, heads, D]. Granite pairs neighbours; Qwen pairs each element with the one D / 2 further on."""
        half = x.shape[-1] // 2
        angles = np.arange(len(x))[:, None, None] * self.setting("rope.freq_base") ** (-np.arange(half) / half)
        neighbours = self.architecture == "granitemoe"
        first, second = (np.s_[..., 0::2], np.s_[..., 1::2]) if neighbours else (np.s_[..., :half], np.s_[..., half:])
        rotated = np.empty_like(x)
        rotated[first] = x[first] * np.cos(angles) - x[second] * np.sin(angles)
        rotated[second] = x[first] * np.sin(angles) + x[second] * np.cos(angles)
        return rotated

    def attention(self, block, x):
        tokens, heads, kv_heads = len(x), self.setting("attention.head_count"), self.setting("attention.head_count_kv")
        q = (x @ self.weight(block + "attn_q").T).reshape(tokens, heads, -1)
        k = (x @ self.weight(block + "attn_k").T).reshape(tokens, kv_heads, -1)
        v = (x @ self.weight(block + "attn_v").T).reshape(tokens, kv_heads, -1)
        if self.architecture == "qwen3moe":
            q, k = self.norm(block + "attn_q_norm", q), self.norm(block + "attn_k_norm", k)
        q, k = self.rotate(q), self.rotate(k)
        scale = self.setting("attention.scale", q.shape[-1] ** -0.5)
        causal = np.tri(tokens, dtype=bool)
        mixed = np.empty_like(q)
        for head in range(heads):
            shared = head // (heads // kv_heads)
            mixed[:, head] = softmax(np.where(causal, q[:, head] @ k[:, shared].T * scale, -np.inf)) @ v[:, shared]
        return mixed.reshape(tokens, -1) @ self.weight(block + "attn_output").T

    def mixture(self, block, x, chosen=None):
        top_k = self.setting("expert_used_count")
        scores = x @ self.weight(block + "ffn_gate_inp").T
        order = np.argsort(-scores, axis=-1, kind="stable")
        ranked = np.pad(np.take_along_axis(scores, order, axis=-1), [(0, 0), (0, 1)], constant_values=-np.inf)
        self.routing_margins.append(ranked[:, top_k - 1] - ranked[:, top_k])
        self.router_logits.append(scores)
        chosen = order[:, :top_k] if chosen is None else chosen
        shares = softmax(np.take_along_axis(scores, chosen, axis=-1))
        y = np.zeros_like(x)
        for expert in np.unique(chosen):
            tokens, ranks = np.nonzero(chosen == expert)
            y[tokens] += shares[tokens, ranks, None] * self.expert(block, expert, x[tokens])
        return y

    def expert(self, block, expert, x):
        if block + "ffn_gate_up_exps.weight" in self.tensors:
            gate, up = np.split(x @ self.weight(block + "ffn_gate_up_exps", expert).T, 2, axis=-1)
        else:
            gate, up = (x @ self.weight(block + name, expert).T for name in ("ffn_gate_exps", "ffn_up_exps"))
        silu = gate * (1 + np.tanh(gate / 2)) / 2
        return (silu * up) @ self.weight(block + "ffn_down_exps", expert).T
