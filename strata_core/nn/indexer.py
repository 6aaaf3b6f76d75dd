"""Sparse attention's indexer: past a budget of positions, it chooses the groups of them that a token sees."""

import logging

import numpy as np

from strata_core import ops
from strata_core.nn.linear import Linear
from strata_core.nn.rope import RoPE
from strata_core.nn.step import Step
from strata_core.nn.weights import Weights
from strata_core.ops.tensor import Tensor
from strata_core.util.errors import file_error
from strata_core.weights.gguf_file import ModelFile

_RELEASED_GROUP_SIZE = 4
_SCORES_AT_ONCE = 1 << 24  # bounds their scratch, which grows with the context


class IndexerConfig:
    def __init__(self, file: ModelFile, rope: RoPE) -> None:
        self.rope = rope
        self.heads, self.size, self.budget = (
            file.integer("{arch}.attention.indexer." + key) for key in ("head_count", "key_length", "top_k")
        )
        # llama.cpp's converter looks for a name of the layers that Transformers has changed, and then writes zeros.
        self._key = f"{file.architecture}.attention.compress_ratios"
        given = set(file.integers(self._key) or ()) - {0}
        self.group_size, self._must_warn = max(given, default=_RELEASED_GROUP_SIZE), not given
        fits = self.size % 8 == 0 and rope.size <= self.size <= ops.MAX_NARROW_HEAD_SIZE
        if len(given) > 1 or self.budget % self.group_size or not fits:
            sizes = f"heads of {self.size}, and groups of {sorted(given)} in a budget of {self.budget}"
            raise file_error(file.path, f"has an indexer with {sizes}, which is not supported")

    def warn_if_assumed(self) -> None:
        if self._must_warn:
            self._must_warn = False
            logging.getLogger("strata").warning(
                f"the file's {self._key} has no size for the indexer's groups, so the released model's "
                f"{_RELEASED_GROUP_SIZE} is assumed. It matters from position {self.budget:,} on."
            )


class Indexer:
    def __init__(self, weights: Weights, config: IndexerConfig) -> None:
        self._config, self._epsilon = config, weights.epsilon
        rows = {"q": config.heads * config.size, "k": config.size}
        self.qk = Linear(*(weights.matrix(f"indexer.{name}_proj", rows[name], weights.hidden) for name in "qk"))
        self._norms = [weights.vector(f"indexer.{name}_norm.weight", config.size) for name in "qk"]

    def __call__(self, x: Tensor, step: Step) -> ops.ScoreGroups | None:
        """Stores the tokens' keys, and returns how attention is to select, or None if the budget covers the context."""
        graph, cache, config, capacity = step.graph, step.cache, self._config, step.cache.capacity
        groups, most = capacity // config.group_size, config.budget // config.group_size
        if groups <= most:
            return None
        config.warn_if_assumed()
        index = cache.index(self, config.size, config.heads, config.group_size)
        qk, rope, (query_norm, key_norm) = self.qk(x), config.rope, self._norms
        rotation, coarse = (step.batch, rope.cos_sin(step), rope.size), rope.coarse_cos_sin(step)
        graph.emit(ops.IndexTokens(qk, index, *rotation, query_norm, key_norm, self._epsilon, step.tokens, coarse))

        at_once = min(step.tokens.limit, max(ops.MAX_GEMV_TOKENS, _SCORES_AT_ONCE // groups))
        selection = ops.Selection(graph.empty(at_once, most + 1, type=np.int32), config.group_size, most)
        return ops.ScoreGroups(qk, index, step.batch, graph.empty(at_once, groups), selection, 0, step.tokens)
