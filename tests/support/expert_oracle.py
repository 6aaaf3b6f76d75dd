"""What routed experts compute, in float64, from gguf's own reader and dequantiser."""

import gguf
import numpy as np


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def activate(name, gate, up, limit=None, up_limit=None):
    if name == "SITU":
        return limit * np.tanh(gate / limit) * sigmoid(gate) * up_limit * np.tanh(up / up_limit)
    if name in ("CLAMPED_SWIGLU", "OPENAI_SWIGLU"):
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    if name == "OPENAI_SWIGLU":
        return gate * sigmoid(1.702 * gate) * (up + 1)
    if name == "GEGLU":
        return 0.5 * gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
    return gate * sigmoid(gate) * up


def expert_sum(path, layer, x, ids, weights, activation="SWIGLU", limit=None):
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def affine(part, expert, rows):
        weight, bias, scale = (
            tensors.get(f"blk.{layer}.ffn_{part}_exps.{kind}") for kind in ("weight", "bias", "scale")
        )
        matrix = gguf.dequantize(weight.data[expert], weight.tensor_type).astype(np.float64)
        matrix *= 1 if scale is None else scale.data[expert]
        return rows @ matrix.T + (0 if bias is None else bias.data[expert])

    y = np.zeros(x.shape)
    for expert in np.unique(ids[ids >= 0]):
        tokens, choices = np.nonzero(ids == expert)
        rows = x[tokens].astype(np.float64)
        if f"blk.{layer}.ffn_gate_up_exps.weight" in tensors:
            gate, up = np.hsplit(affine("gate_up", expert, rows), 2)
        else:
            gate, up = affine("gate", expert, rows), affine("up", expert, rows)
        outputs = affine("down", expert, activate(activation, gate, up, limit))
        np.add.at(y, tokens, weights[tokens, choices, None] * outputs)
    return y
