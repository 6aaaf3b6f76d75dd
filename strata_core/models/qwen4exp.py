"""Qwen3.8-Flash-Next: Qwen3.5's block with a gated residual, sparse attention and a table of n-grams."""

from strata_core.models.base import Transformer, main_layers
from strata_core.nn.attention import Attention
from strata_core.nn.delta_net import DeltaNet, split_layers
from strata_core.nn.hyper_connections import StreamsResidual
from strata_core.nn.moe import Mixture
from strata_core.nn.mtp import DraftInput
from strata_core.nn.ngrams import NGrams
from strata_core.nn.rope import AttentionShape
from strata_core.nn.weights import DenseWeights
from strata_core.weights.gguf_file import ModelFile


def build(file: ModelFile, drafts: bool = False) -> Transformer:
    """If it `drafts`, it has one more block, of attention."""
    weights, layers = DenseWeights(file), main_layers(file)
    recurrent, attending = split_layers(file, layers)
    shape = AttentionShape.read(file, interleaved_rotation=False, normalises_heads=True)
    ngrams = NGrams(weights, layers) if file.integers("{arch}.ple.layers") else None
    return Transformer(
        weights,
        StreamsResidual(weights, layers, ngrams, drafts),
        [
            DeltaNet(weights, recurrent, gates_by_sigmoid=True),  # a file does not say; the released model does so
            Attention(weights, attending + [len(layers)] * drafts, shape, is_gated=True, is_sparse=True),
        ],
        Mixture(weights, range(len(layers) + drafts), is_shared=True),
        ngrams=ngrams,
        draft_input=DraftInput(weights, len(layers)) if drafts else None,
    )
