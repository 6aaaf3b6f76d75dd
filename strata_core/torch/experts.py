"""The cached experts, called with PyTorch's tensors."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from strata_core.api.experts import Experts
from strata_core.experts.stats import CacheStats
from strata_core.util.errors import InputError


class _ForwardOnly(torch.autograd.Function):
    """Makes `backward` raise. With a detached result it would succeed, and lack the experts' part of each gradient."""

    @staticmethod
    def forward(context: Any, owner: "TensorExperts", layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return owner._sum(layer, x, ids, weights)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise InputError("gradients cannot pass through cached experts: they are for inference only")


class TensorExperts:
    """A wrapper that owns the result of `open_experts`, and calls it with PyTorch tensors on any device."""

    def __init__(self, experts: Experts) -> None:
        self._experts, self._plugin, self._device = experts, experts._backend.plugin, experts._backend.device
        self._is_within_reach: dict[torch.device, bool] = {}

    @property
    def stats(self) -> CacheStats:
        """The expert cache's totals so far, in this process."""
        return self._experts.stats

    def __call__(self, layer: int, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Maps x [tokens, hidden], with ids and weights [tokens, k], to float32 [tokens, hidden] on x's device."""
        for name, given in (("x", x), ("expert_ids", expert_ids), ("weights", weights)):
            if not isinstance(given, Tensor):
                raise InputError(f"{name} must be a PyTorch tensor, not {type(given).__name__}")
            is_ids = name == "expert_ids"
            if given.is_floating_point() == is_ids or given.is_complex() or given.dtype == torch.bool:
                raise InputError(f"{name} must hold {'integers' if is_ids else 'floats'}, not {given.dtype}")
        if not torch.is_grad_enabled():
            return self._sum(layer, x, expert_ids, weights)
        y: Tensor = _ForwardOnly.apply(self, layer, x, expert_ids, weights)  # type: ignore[no-untyped-call]
        return y

    def _sum(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Returns the experts' weighted sum. Float64 tensors, and those on another device, go through the host."""
        if (device := x.device) not in self._is_within_reach:
            self._is_within_reach[device] = self._plugin.can_read(self._device, *x.new_empty(0).__dlpack_device__())
        if self._is_within_reach[device] and torch.float64 not in (x.dtype, weights.dtype):
            y: Tensor = self._experts(layer, x, ids.to(device), weights.to(device))
        else:
            y = self._experts(layer, x.cpu(), ids.cpu(), weights.cpu()).to(device)
        return y

    def close(self) -> None:
        self._experts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
