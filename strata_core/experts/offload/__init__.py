"""CPU offload: the CPU computes some of a layer's misses from RAM, while the others cross PCIe."""

from strata_core.experts.offload.offload import MAX_PREFILL_TOKENS, CpuOffload, open_offload

__all__ = ["MAX_PREFILL_TOKENS", "CpuOffload", "open_offload"]
