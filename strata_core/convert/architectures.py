"""Maps each architecture's config and tensors to GGUF, with the names and layouts that llama.cpp expects."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from strata_core.convert.config import Config
from strata_core.util.errors import file_error


@dataclass(frozen=True)
class OutputTensor:
    name: str
    shape: tuple[int, ...]
    parts: list[NDArray[Any]]  # views of the checkpoint, [rows, columns] each; their rows in turn are the tensor's
    keep_float32: bool = False


class Tensors:
    """Hands each of a checkpoint's tensors out once, so that any left over can be refused."""

    def __init__(self, config: Config, tensors: dict[str, NDArray[Any]]) -> None:
        self.folder = config.path.parent
        self.left = dict(tensors)

    def either(self, usual: str, other: str) -> str:
        return other if other in self.left else usual

    def take(self, source: str, *shape: int) -> NDArray[Any]:
        if (tensor := self.left.pop(source, None)) is None:
            raise file_error(self.folder, f"has no tensor {source!r}")
        if tensor.shape != shape:
            raise file_error(self.folder, f"has tensor {source!r} of shape {tensor.shape}, but its config says {shape}")
        return tensor

    def copy(self, name: str, source: str, *shape: int, keep_float32: bool = False) -> OutputTensor:
        rows = self.take(source, *shape).reshape(-1, shape[-1])
        return OutputTensor(f"{name}.weight", shape, [rows], keep_float32 or len(shape) == 1)


class Architecture:
    """The conversion of a decoder that has grouped-query attention and an MoE block in every layer."""

    name: str
    width_key: str

    def __init__(self, config: Config) -> None:
        self.config = config
        self.layers = config.integer("num_hidden_layers")
        self.hidden = config.integer("hidden_size")
        self.vocab = config.integer("vocab_size")
        self.heads = config.integer("num_attention_heads")
        self.kv_heads = config.integer("num_key_value_heads", self.heads)
        self.head_dim = config.integer("head_dim", self.hidden // self.heads)
        self.experts = config.integer("num_experts" if "num_experts" in config.values else "num_local_experts")
        self.width = config.integer(self.width_key)
        if self.head_dim % 2:
            raise file_error(config.path, f"gives heads of {self.head_dim} elements, which cannot be rotated in pairs")

    def metadata(self) -> dict[str, int | float]:
        """Returns the GGUF metadata, with keys that lack the architecture's prefix."""
        return {
            "block_count": self.layers,
            "context_length": self.config.integer("max_position_embeddings"),
            "embedding_length": self.hidden,
            "feed_forward_length": self.config.integer("intermediate_size"),
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "rope.freq_base": self.config.number("rope_theta", 10000.0),
            "attention.layer_norm_rms_epsilon": self.config.number("rms_norm_eps", 1e-6),
            "expert_count": self.experts,
            "expert_used_count": self.config.integer("num_experts_per_tok"),
        }

    def plan(self, checkpoint: dict[str, NDArray[Any]]) -> list[OutputTensor]:
        tensors = Tensors(self.config, checkpoint)
        plan = [tensors.copy("token_embd", "model.embed_tokens.weight", self.vocab, self.hidden)]
        for layer in range(self.layers):
            block, source = f"blk.{layer}.", f"model.layers.{layer}."
            plan.append(tensors.copy(block + "attn_norm", source + "input_layernorm.weight", self.hidden))
            plan += self.queries_and_keys(tensors, block, source + "self_attn.")
            plan += self.values_and_output(tensors, block, source + "self_attn.")
            plan.append(tensors.copy(block + "ffn_norm", source + "post_attention_layernorm.weight", self.hidden))
            plan += self.moe(tensors, block, source)
        plan.append(tensors.copy("output_norm", "model.norm.weight", self.hidden))
        if "lm_head.weight" in checkpoint or not self.config.values.get("tie_word_embeddings"):
            plan.append(tensors.copy("output", "lm_head.weight", self.vocab, self.hidden))
        if tensors.left:
            raise file_error(tensors.folder, f"has tensor {min(tensors.left)!r}, which is no part of {self.name}")
        return plan

    def queries_and_keys(self, tensors: Tensors, block: str, source: str) -> Iterator[OutputTensor]:
        raise NotImplementedError

    def moe(self, tensors: Tensors, block: str, layer: str) -> Iterator[OutputTensor]:
        raise NotImplementedError

    def values_and_output(self, tensors: Tensors, block: str, source: str) -> Iterator[OutputTensor]:
        yield tensors.copy(block + "attn_v", source + "v_proj.weight", self.kv_heads * self.head_dim, self.hidden)
        yield tensors.copy(block + "attn_output", source + "o_proj.weight", self.hidden, self.heads * self.head_dim)

    def router(self, tensors: Tensors, block: str, source: str) -> OutputTensor:
        return tensors.copy(block + "ffn_gate_inp", source, self.experts, self.hidden, keep_float32=True)

    def fused_experts(self, tensors: Tensors, block: str, gate_up: str, down: str) -> Iterator[OutputTensor]:
        """Splits a fused gate_up tensor, in which each expert's gate rows come before its up rows, and adds down."""
        both = tensors.take(gate_up, self.experts, 2 * self.width, self.hidden)
        for part, half in (("gate", both[:, : self.width]), ("up", both[:, self.width :])):
            yield OutputTensor(f"{block}ffn_{part}_exps.weight", half.shape, list(half))
        yield tensors.copy(block + "ffn_down_exps", down, self.experts, self.hidden, self.width)


class GraniteMoe(Architecture):
    name = "granitemoe"
    width_key = "intermediate_size"

    def metadata(self) -> dict[str, int | float]:
        if self.head_dim * self.heads != self.hidden:
            raise self.config.refusal("head_dim")
        return super().metadata() | {
            "vocab_size": self.vocab,
            "rope.dimension_count": self.head_dim,
            "attention.scale": self.config.number("attention_multiplier", 1.0),
            "embedding_scale": self.config.number("embedding_multiplier", 1.0),
            "residual_scale": self.config.number("residual_multiplier", 1.0),
            "logit_scale": self.config.number("logits_scaling", 1.0),
        }

    def queries_and_keys(self, tensors: Tensors, block: str, source: str) -> Iterator[OutputTensor]:
        """Permutes Q and K for RoPE: Transformers pairs a head's row i with row i + D / 2, GGUF with the next."""
        for letter, heads in (("q", self.heads), ("k", self.kv_heads)):
            matrix = tensors.take(f"{source}{letter}_proj.weight", heads * self.head_dim, self.hidden)
            halves = matrix.reshape(heads, 2, self.head_dim // 2, self.hidden)
            pairs = [pair for head in halves for pair in head.swapaxes(0, 1)]
            yield OutputTensor(f"{block}attn_{letter}.weight", matrix.shape, pairs)

    def moe(self, tensors: Tensors, block: str, layer: str) -> Iterator[OutputTensor]:
        source = layer + "block_sparse_moe."
        yield self.router(tensors, block, tensors.either(source + "router.layer.weight", source + "router.weight"))
        gate_up = tensors.either(source + "input_linear.weight", source + "experts.gate_up_proj")
        down = tensors.either(source + "output_linear.weight", source + "experts.down_proj")
        yield from self.fused_experts(tensors, block, gate_up, down)


class Qwen3Moe(Architecture):
    name = "qwen3moe"
    width_key = "moe_intermediate_size"

    def metadata(self) -> dict[str, int | float]:
        if self.config.values.get("norm_topk_prob") is not True:  # a qwen3moe file always normalises
            raise self.config.refusal("norm_topk_prob")
        return super().metadata() | {
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "expert_feed_forward_length": self.width,
        }

    def queries_and_keys(self, tensors: Tensors, block: str, source: str) -> Iterator[OutputTensor]:
        for letter, heads in (("q", self.heads), ("k", self.kv_heads)):
            name = f"{block}attn_{letter}"
            yield tensors.copy(name, f"{source}{letter}_proj.weight", heads * self.head_dim, self.hidden)
            yield tensors.copy(f"{name}_norm", f"{source}{letter}_norm.weight", self.head_dim)

    def moe(self, tensors: Tensors, block: str, layer: str) -> Iterator[OutputTensor]:
        yield self.router(tensors, block, layer + "mlp.gate.weight")
        source = layer + "mlp.experts."
        if source + "gate_up_proj" in tensors.left:
            yield from self.fused_experts(tensors, block, source + "gate_up_proj", source + "down_proj")
            return
        for part in ("gate", "up", "down"):
            shape = (self.hidden, self.width) if part == "down" else (self.width, self.hidden)
            matrices = [tensors.take(f"{source}{expert}.{part}_proj.weight", *shape) for expert in range(self.experts)]
            yield OutputTensor(f"{block}ffn_{part}_exps.weight", (self.experts, *shape), matrices)


ARCHITECTURES = {"GraniteMoeForCausalLM": GraniteMoe, "Qwen3MoeForCausalLM": Qwen3Moe}


def architecture_of(config: Config) -> Architecture:
    """Picks the architecture, and makes every check that needs only the config, so that no download is in vain."""
    for name, kind in ARCHITECTURES.items():
        if config.values.get("architectures") == [name]:
            config.refuse_unsupported_features()
            architecture = kind(config)
            architecture.metadata()
            return architecture
    named = config.values.get("architectures")
    raise file_error(
        config.path,
        (f"describes {named!r:.200}" if named else "names no architecture")
        + f"; only {' and '.join(ARCHITECTURES)} can be converted, so use llama.cpp's convert_hf_to_gguf.py",
    )
