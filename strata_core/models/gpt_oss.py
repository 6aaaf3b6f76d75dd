"""OpenAI's gpt-oss: biases everywhere, a sink for each head, and a short window in every other layer."""

from strata_core.models.base import Transformer, main_layers
from strata_core.nn.attention import Attention
from strata_core.nn.moe import Mixture
from strata_core.nn.norm import PlainResidual
from strata_core.nn.rope import AttentionShape
from strata_core.nn.weights import DenseWeights
from strata_core.weights.gguf_file import ModelFile


def build(file: ModelFile) -> Transformer:
    weights, layers = DenseWeights(file), main_layers(file)
    shape = AttentionShape.read(file, interleaved_rotation=False, normalises_heads=False)
    slides = file.integers("{arch}.attention.sliding_window_pattern", len(layers)) or [n % 2 == 0 for n in layers]
    windows = {n: file.integer("{arch}.attention.sliding_window") for n in layers if slides[n]}
    return Transformer(
        weights,
        PlainResidual(weights, layers, "post_attention_norm"),
        [Attention(weights, layers, shape, has_biases_and_sinks=True, windows=windows)],
        Mixture(weights, layers, has_biases=True),
    )
