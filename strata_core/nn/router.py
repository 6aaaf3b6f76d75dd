"""Routers, which choose each token's experts and weigh them."""

import numpy as np

from strata_core import ops
from strata_core.nn.linear import Linear
from strata_core.nn.weights import Weights
from strata_core.ops.graph import graph_of
from strata_core.ops.tensor import NULL, Tensor
from strata_core.util.errors import file_error

_SIGMOID = 2  # among the values of expert_gating_func


class Router:
    """Chooses the top-k logits, and weighs their experts by the softmax over them."""

    def __init__(self, weights: Weights, bias: bool = False) -> None:
        file, found = weights.file, weights.file_experts
        self._top_k, self._count = file.integer("{arch}.expert_used_count"), found.count
        if (count := file.integer("{arch}.expert_count", found.count)) != found.count:
            raise file_error(file.path, f"has an expert_count of {count}, but its tensors hold {found.count}")
        self._bias = weights.vector("ffn_gate_inp.bias", count) if bias else NULL
        self._logits = Linear(weights.matrix("ffn_gate_inp", count, weights.hidden))
        self._sigmoid = ops.SigmoidRouting()

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the experts' ids and their weights, each [tokens, top_k]."""
        graph, logits = graph_of(x), self._logits(x)
        ids, weights = graph.empty(x.rows, self._top_k, type=np.int32), graph.empty(x.rows, self._top_k)
        graph.emit(ops.TopK(logits, ids, weights, x.rows, self._count, self._top_k, self._bias, self._sigmoid))
        return ids, weights


class SigmoidRouter(Router):
    """Routes as DeepSeek-V3 does: by sigmoids, with a selection bias, and perhaps only within the best groups."""

    def __init__(self, weights: Weights, normalises: bool) -> None:
        """`normalises` applies unless the file has `expert_weights_norm`."""
        super().__init__(weights)
        file = weights.file
        if (function := file.integer("{arch}.expert_gating_func", 0, minimum=0)) not in (0, _SIGMOID):
            raise file_error(file.path, f"has an expert_gating_func of {function}, and only the sigmoid is supported")
        groups = file.integer("{arch}.expert_group_count", 1, minimum=0) or 1
        used = file.integer("{arch}.expert_group_used_count") if groups > 1 else 1
        size, rest = divmod(self._count, groups)
        if groups > 1 and (rest or size < 2 or not self._top_k / size <= used <= groups <= ops.MAX_EXPERT_GROUPS):
            choice = f"{self._top_k} of {self._count} experts from {used} of {groups} groups"
            raise file_error(file.path, f"chooses {choice}, which is not supported")
        self._sigmoid = ops.SigmoidRouting(
            weights.vector("exp_probs_b.bias", self._count),
            scale=file.number("{arch}.expert_weights_scale", 0.0) or 1.0,
            normalises=file.flag("{arch}.expert_weights_norm", normalises),
            groups=groups,
            used_groups=used,
        )
