"""Sparse attention's indexer: past a budget of positions, it chooses the groups of them that a token sees."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from strata_core import ops
from strata_core.nn.rope import AttentionShape
from strata_core.nn.step import Batch, Family
from strata_core.nn.weights import DenseWeights
from strata_core.runtime.backend import Backend
from strata_core.util.errors import file_error

_RELEASED_GROUP_SIZE = 4
_SCORES_AT_ONCE = 1 << 24  # bounds their work space, which grows with the context


class Indexer(Family):
    def __init__(self, weights: DenseWeights, layers: Sequence[int], shape: AttentionShape) -> None:
        file, self._shape = weights.file, shape
        self._heads, self._size, self._budget = (
            file.integer("{arch}.attention.indexer." + key) for key in ("head_count", "key_length", "top_k")
        )
        # llama.cpp's converter looks for a name of the layers that Transformers has changed, and then writes zeros.
        self._key = f"{file.architecture}.attention.compress_ratios"
        given = set(file.integers(self._key) or ()) - {0}
        self._group_size, self._is_assumed = max(given, default=_RELEASED_GROUP_SIZE), not given
        fits = self._size % 8 == 0 and shape.rotated <= self._size <= ops.MAX_HEAD_SIZE
        if len(given) > 1 or self._budget % self._group_size or not fits:
            sizes = f"heads of {self._size}, and groups of {sorted(given)} in a budget of {self._budget}"
            raise file_error(file.path, f"has an indexer with {sizes}, which is not supported")
        rows = {"q": self._heads * self._size, "k": self._size}
        self._projections = {
            n: [weights.matrix(f"blk.{n}.indexer.{name}_proj.weight", rows[name], shape.hidden) for name in "qk"]
            for n in layers
        }
        self._gains = {
            n: [weights.vector(f"blk.{n}.indexer.{name}_norm.weight", self._size) for name in "qk"] for n in layers
        }

    def allocate(self, backend: Backend, context: int) -> None:
        super().allocate(backend, context)
        self._groups, self._most = context // self._group_size, self._budget // self._group_size
        self._mask_words, self._indices = -(-context // 32), dict[int, ops.Index]()
        if self._groups <= self._most:
            return  # every token will see every position
        if self._is_assumed:
            logging.getLogger("strata").warning(
                f"the file's {self._key} has no size for the indexer's groups, so the released model's "
                f"{_RELEASED_GROUP_SIZE} is assumed. It matters from position {self._budget:,} on."
            )
        memory, purpose = backend.memory, f"indices for {context:,} tokens"
        for layer in self._projections:
            keys, pooled = (memory.allocate(nbytes * self._size, purpose) for nbytes in (2 * context, 4 * self._groups))
            self._indices[layer] = ops.Index(keys, pooled, self._size, self._heads, self._group_size, context)

    def take_work_space(self, chunk: int) -> None:
        self.at_once = chunk  # the most tokens that `select` takes
        if self._indices:
            self.at_once = min(chunk, max(ops.MAX_GEMV_TOKENS, _SCORES_AT_ONCE // self._groups))
            self._projected = self._floats(chunk, self._heads + 1, self._size)
            widths = self._groups, self._most + 1, self._mask_words
            self._scores, groups, masks = (self._floats(self.at_once, width) for width in widths)
            self._selection = ops.Selection(groups, self._group_size, self._most, masks)

    def remember(self, layer: int, x: ops.Activations, turns: int, batch: Batch) -> Iterator[ops.Operation]:
        if index := self._indices.get(layer):
            shape, (query_norm, key_norm) = self._shape, (gain.address for gain in self._gains[layer])
            yield from self._project(self._projections[layer], x, self._projected, batch)
            yield ops.IndexTokens(
                self._projected,
                index,
                batch.position,
                turns,
                shape.rotated,
                query_norm,
                key_norm,
                shape.epsilon,
                batch.tokens,
            )

    def select(
        self, layer: int, batch: Batch, first: int, tokens: int, with_masks: bool
    ) -> Generator[ops.Operation, None, ops.Selection]:
        """For some of the tokens that were last remembered."""
        if not (index := self._indices.get(layer)):
            return ops.Selection()
        selection = self._selection if with_masks else replace(self._selection, masks=0)
        yield (
            scored := ops.ScoreGroups(self._projected, index, batch.position, self._scores, selection, first, tokens)
        )
        yield ops.SelectGroups(scored)
        return selection
