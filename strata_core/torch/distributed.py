"""Expert parallelism over a process group: each rank computes its own experts, and the partial sums are all-reduced."""

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from strata_core.api.experts import Experts, open_experts
from strata_core.torch.experts import TensorExperts
from strata_core.util.errors import InputError, quoted
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile

# Nothing may keep a group past destroy_process_group(): if one of gloo's threads frees a tensor while Python exits,
# the process aborts. Left for Transformers to import, this module would keep the group in its default arguments.
if not dist.is_initialized():
    import torch.distributed.nn


class SplitExperts(TensorExperts):
    """One rank's experts, from `split_experts`. Expert e of every layer belongs to rank e modulo the world size."""

    def __init__(self, experts: Experts, count: int, group: dist.ProcessGroup) -> None:
        super().__init__(experts)
        self._count, self._group = count, weakref.ref(group)

    def _sum(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if (group := self._group()) is None:
            raise InputError("the process group of these experts has been destroyed")
        ids = ids.to(x.device, torch.int64)
        self._check_agreement(layer, ids, group)
        y = super()._sum(layer, x, ids.masked_fill(ids % group.size() != group.rank(), -1), weights)
        dist.all_reduce(y, group=group)
        return y

    def _check_agreement(self, layer: int, ids: Tensor, group: dist.ProcessGroup) -> None:
        """Raises unless all ranks make the same call, with valid expert ids.

        Ranks that sample with seeds of their own drift apart, and would then add up different tokens' experts. Ids are
        checked here so that every rank refuses a call at once and none is left waiting for the others.
        """
        flat = torch.cat([ids.flatten(), ids.new_zeros(1)])
        digest = (flat * torch.arange(1, len(flat) + 1, device=ids.device)).sum()
        summary = torch.cat([torch.stack([*flat.aminmax(), digest]), ids.new_tensor([layer, *ids.shape])])
        extremes = torch.stack([summary, -summary])  # one reduction gives the greatest and the least
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        greatest, negated_least = extremes.tolist()
        if greatest != [-value for value in negated_least]:
            raise InputError(f"the ranks' calls differ at layer {layer}: give every rank the same tokens and seed")
        for expert in greatest[:2]:
            if not -1 <= expert < self._count:
                raise InputError(f"expert id {expert} is out of range: a layer has {self._count}, and -1 is none")


def checked_group(group: object) -> dist.ProcessGroup:
    if not isinstance(group, dist.ProcessGroup):
        raise InputError(
            "group must be a process group that this rank is in, such as torch.distributed.group.WORLD "
            f"after init_process_group(), not {quoted(group)}"
        )
    return group


def split_experts(
    path: str | os.PathLike[str],
    backend: str = "auto",
    expert_cache: str | int = "auto",
    *,
    device: int | None = None,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> SplitExperts:
    """Opens this rank's share of a GGUF file's routed experts. `group` is all ranks unless given.

    Every rank makes the same calls, with the same tensors, and gets the whole sum. The other arguments are those of
    `open_experts`, and are each rank's own.
    """
    group = checked_group(dist.group.WORLD if group is None else group)
    with ModelFile(path) as file:
        count = find_experts(file).count
    return SplitExperts(open_experts(path, backend, expert_cache, device=device, **options), count, group)
