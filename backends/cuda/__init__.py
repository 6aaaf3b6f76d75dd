"""The plugin for NVIDIA GPUs."""

from strata_common import GPU_IMPLEMENTATIONS
from strata_core.runtime.interface import Device, Place, Plugin, Toolchain
from strata_cuda import compiler, probe


class CudaPlugin(Plugin):
    name = "cuda"
    interface_version = 2
    implementations = GPU_IMPLEMENTATIONS
    is_asynchronous = True

    def devices(self) -> list[Device]:
        return probe.devices()

    def toolchain(self, architecture: str, subgroup_width: int) -> Toolchain:
        return compiler.toolchain(architecture, probe.driver_version())

    def can_read(self, device: Device, place: int, number: int) -> bool:
        return place in (Place.CUDA, Place.CUDA_MANAGED) and number == device.index

    def clashes(self) -> list[str]:
        return compiler.clashes(probe.driver_version())


plugin = CudaPlugin()
