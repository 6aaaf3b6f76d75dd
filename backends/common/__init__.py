"""The GPU kernels, written once for every vendor, and the names under which a plugin registers them."""

from strata_core.runtime.interface import Implementation, ops

_DEFAULT_NAMES = {ops.Gemv: "subgroup", ops.FetchThroughRing: "host"}

_OPERATIONS = [operation for operation in ops.OPERATIONS if operation is not ops.StageMisses]

GPU_IMPLEMENTATIONS = (
    *(Implementation(operation, _DEFAULT_NAMES.get(operation, "shared")) for operation in _OPERATIONS),
    Implementation(ops.Gemv, "portable"),
)
