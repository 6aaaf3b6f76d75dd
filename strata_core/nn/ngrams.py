"""Embeddings of the last few tokens taken together, from a hashed table that is too large to load."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.nn.linear import Linear
from strata_core.nn.step import Step, TableLookup
from strata_core.nn.weights import Weights
from strata_core.ops.tensor import Tensor
from strata_core.util.errors import file_error
from strata_core.weights.shards import LOOKUP_TABLE

_Hashes = NDArray[np.uint64]


def _row_ids(
    multipliers: _Hashes, offsets: _Hashes, sizes: _Hashes, end_of_text: int, ids: Sequence[int], first: int
) -> NDArray[np.int64]:
    """Returns [tokens, heads] for `ids[first:]`. No n-gram reaches back beyond the start, or the end of a text."""
    back, count = len(multipliers) - 1, len(ids) - first
    padded = np.array(([end_of_text] * back + list(ids[max(first - back, 0) :]))[-back - count :], np.uint64)
    mixed, is_cut, rows = padded[back:] * multipliers[0], np.zeros(count, bool), []
    for shift in range(1, len(multipliers)):
        earlier = padded[back - shift : -shift]
        is_cut |= earlier == end_of_text
        mixed ^= np.where(is_cut, np.uint64(end_of_text), earlier) * multipliers[shift]
        rows.append(mixed[:, None] % sizes[shift - 1] + offsets[shift - 1])
    return np.hstack(rows).astype(np.int64)


class NgramEmbedding:
    """Adds the n-grams' embedding to the streams before one `layer`, gated by each stream, and then its convolution."""

    def __init__(self, weights: Weights) -> None:
        file, self._epsilon = weights.file, weights.epsilon
        self._order, self._taps = (
            file.integer("{arch}.ple.ngram_size", minimum=2),
            file.integer("{arch}.ple.conv_kernel"),
        )
        if LOOKUP_TABLE not in weights:
            raise file_error(file.path, "lacks its n-gram table: put the model's ple-*.gguf file in the same folder")
        end_of_text = file.integer("{arch}.ple.eos_token_id", minimum=0)
        heads, table = (self._order - 1) * file.integer("{arch}.ple.heads_per_ngram"), weights.stored(LOOKUP_TABLE)
        lengths = {"layers": 1, "layer_multipliers": self._order, "head_offsets": heads, "head_vocab_sizes": heads}
        chosen, multipliers, offsets, sizes = (file.integers("{arch}.ple." + k, n) or [] for k, n in lengths.items())
        is_whole = chosen and multipliers and offsets and sizes and chosen[0] < weights.layers and len(table.shape) == 2
        if not is_whole or not all(0 < size <= table.shape[0] - at for at, size in zip(offsets, sizes, strict=True)):
            raise file_error(file.path, "has an n-gram table that its 'ple' metadata does not describe")
        if (self._taps - 1) * self._order > ops.MAX_REACH or end_of_text >= 1 << 32:
            raise file_error(file.path, f"has n-grams of {self._order} with {self._taps} taps, which is not supported")
        starts, spans = (np.array(values, np.uint64).reshape(self._order - 1, -1) for values in (offsets, sizes))
        row_ids = partial(_row_ids, np.array(multipliers, np.uint64), starts, spans, end_of_text)
        self.lookup = TableLookup(table, heads, row_ids)

        self.layer, block = chosen[0], weights.block(chosen[0])
        width = file.integer("{arch}.hyper_connection.count") * weights.hidden
        rows = {"ple_key": width, "ple_value": weights.hidden}
        self.key_value = Linear(*(block.matrix(name, count, heads * table.shape[1]) for name, count in rows.items()))
        self._norms = [block.vector(f"ple_norm_{name}.weight", width) for name in ("key", "query", "conv")]
        self._conv = block.constant(block.floats("ple_conv1d.weight", width, self._taps).T)

    def __call__(self, streams: Tensor, step: Step) -> Tensor:
        graph, tokens, width, (count, hidden) = step.graph, step.tokens, streams.width, streams.row_shape
        key_value, terms = self.key_value(step.embed(self.lookup)), graph.empty(tokens, width)
        hyper = ops.HyperState(tokens, count, hidden, normalised=terms)
        key_norm, state_norm, output_norm = self._norms
        graph.emit(ops.NgramGate(hyper, streams, key_value, key_norm, state_norm, output_norm, self._epsilon))
        history, convolved = step.cache.state(self, (self._taps - 1) * self._order, width), graph.empty(tokens, width)
        kernel = self._conv, self._taps, self._order
        graph.emit(ops.CausalConv(terms, width, *kernel, history, step.batch, convolved, tokens, width))
        return streams + convolved
