"""Qwen3.5's and 3.6's mixtures of experts, such as 35B-A3B: the dense model, with experts in place of each MLP."""

from strata_core import nn
from strata_core.models.base import Layer
from strata_core.models.qwen35 import Qwen35
from strata_core.nn import Weights


class Qwen35Moe(Qwen35):
    def ffn(self, block: Weights) -> Layer:
        return nn.MoE(block, shared=nn.SharedExpert(block))
