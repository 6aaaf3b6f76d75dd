"""The GPU kernels, written once for every vendor, and the names under which a plugin registers them."""

from strata_core.backend.interface import Implementation, operations

_DEFAULT_NAMES = {operations.Product: "subgroup", operations.PullThroughRing: "host"}

_OPERATIONS = [operation for operation in operations.OPERATIONS if operation is not operations.StageMisses]

GPU_IMPLEMENTATIONS = (
    *(Implementation(operation, _DEFAULT_NAMES.get(operation, "shared")) for operation in _OPERATIONS),
    Implementation(operations.Product, "portable"),
)
