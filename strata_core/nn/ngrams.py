"""Embeddings of the last few tokens taken together, from a hashed table that is too large to load."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.nn.step import Batch, Family
from strata_core.nn.weights import DenseWeights
from strata_core.runtime.backend import Backend
from strata_core.util.errors import file_error
from strata_core.weights.shards import LOOKUP_TABLE


class NGrams(Family):
    embedded: int  # [tokens, heads, the table's width], for the caller to fill with the table's `rows`

    def __init__(self, weights: DenseWeights, layers: range) -> None:
        file = weights.file
        self._hidden, self._streams = (
            file.integer("{arch}.embedding_length"),
            file.integer("{arch}.hyper_connection.count"),
        )
        self._epsilon = file.number("{arch}.attention.layer_norm_rms_epsilon")
        self._order, self._taps = (
            file.integer("{arch}.ple.ngram_size", minimum=2),
            file.integer("{arch}.ple.conv_kernel"),
        )
        self._end_of_text = file.integer("{arch}.ple.eos_token_id", minimum=0)
        self.heads = (self._order - 1) * file.integer("{arch}.ple.heads_per_ngram")
        self.table = weights.tensor(LOOKUP_TABLE)
        chosen, multipliers, offsets, sizes = (
            file.integers("{arch}.ple." + key, length) or []
            for key, length in (
                ("layers", 1),
                ("layer_multipliers", self._order),
                ("head_offsets", self.heads),
                ("head_vocab_sizes", self.heads),
            )
        )
        is_whole = chosen and multipliers and offsets and sizes and chosen[0] in layers and len(self.table.shape) == 2
        if not is_whole or not all(
            0 < size <= self.table.shape[0] - at for at, size in zip(offsets, sizes, strict=True)
        ):
            raise file_error(file.path, "has an n-gram table that its 'ple' metadata does not describe")
        if (self._taps - 1) * self._order > ops.MAX_REACH or self._end_of_text >= 1 << 32:
            raise file_error(file.path, f"has n-grams of {self._order} with {self._taps} taps, which is not supported")
        self.layer = chosen[0]
        self._multipliers = np.array(multipliers, np.uint64)
        self._offsets, self._sizes = (np.array(a, np.uint64).reshape(self._order - 1, -1) for a in (offsets, sizes))

        prefix, width, self._width = (
            f"blk.{self.layer}.ple_",
            self._streams * self._hidden,
            self.heads * self.table.shape[1],
        )
        rows = {"key": width, "value": self._hidden}
        self._projections = [
            weights.matrix(f"{prefix}{name}.weight", count, self._width) for name, count in rows.items()
        ]
        self._gains = [weights.vector(f"{prefix}norm_{name}.weight", width) for name in ("key", "query", "conv")]
        self._convolution = weights.keep_floats(weights.floats(f"{prefix}conv1d.weight", width, self._taps).T)

    def rows(self, ids: Sequence[int], first: int) -> NDArray[np.int64]:
        """[tokens, heads] for `ids[first:]`. No n-gram reaches back beyond the start, or the end of a text."""
        back, count = self._order - 1, len(ids) - first
        padded = np.array(([self._end_of_text] * back + list(ids[max(first - back, 0) :]))[-back - count :], np.uint64)
        mixed, is_cut, rows = padded[back:] * self._multipliers[0], np.zeros(count, bool), []
        for shift in range(1, self._order):
            earlier = padded[back - shift : -shift]
            is_cut |= earlier == self._end_of_text
            mixed ^= np.where(is_cut, np.uint64(self._end_of_text), earlier) * self._multipliers[shift]
            rows.append(mixed[:, None] % self._sizes[shift - 1] + self._offsets[shift - 1])
        return np.hstack(rows).astype(np.int64)

    def allocate(self, backend: Backend, context: int) -> None:
        super().allocate(backend, context)
        self._history = self._take_state((self._taps - 1) * self._order * self._streams * self._hidden)
        self._window = self._take_for_replay(self._streams * self._hidden)

    def take_work_space(self, chunk: int) -> None:
        self.embedded = self._backend.memory.allocate(4 * chunk * self._width, "work space")  # it waits for its layer
        self._recalled = self._floats(chunk, self._streams + 1, self._hidden)
        self._via = self._inputs(chunk, self._width, self._projections)

    def __call__(self, streams: ops.HyperState, state: int, batch: Batch) -> Iterator[ops.Operation]:
        """Adds to the state."""
        key_norm, state_norm, output_norm = (gain.address for gain in self._gains)
        yield from self._project_floats(self._projections, self.embedded, self._via, self._recalled, batch)
        streams = streams if batch.is_prefill else replace(streams, normalised=self._window)
        yield ops.NgramGate(streams, state, self._recalled, key_norm, state_norm, output_norm, self._epsilon)
        yield self._convolve(streams.normalised, state, batch, adds=True)

    def _convolve(self, source: int, out: int, batch: Batch, adds: bool) -> ops.Operation:
        width, kernel = self._streams * self._hidden, (self._convolution.address, self._taps, self._order)
        return ops.CausalConv(
            source, width, *kernel, self._history, batch.position, out, batch.tokens, width, adds=adds
        )

    def replay(self, batch: Batch) -> Iterator[ops.Operation]:
        yield self._convolve(self._window, self._recalled, batch, adds=False)  # only its history is wanted
