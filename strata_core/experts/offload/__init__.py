"""CPU offload: the CPU computes some of a layer's misses from RAM, while the others cross PCIe."""

from strata_core.experts.offload.offload import CpuOffload, open_offload

__all__ = ["CpuOffload", "open_offload"]
