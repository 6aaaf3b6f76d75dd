"""Keeps some layers' matrices in pinned memory, where a model's dense weights do not all fit the GPU.

Each is copied to the GPU just before the operation that reads it, into memory that all those layers share. So it
crosses PCIe once a step, however many tokens the step has, and the kernels and their results stay the same.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from strata_core import ops
from strata_core.engine.weight_loader import allocate_weights
from strata_core.nn.weights import Weight
from strata_core.ops.tensor import Buffer, Tensor
from strata_core.runtime.fusion import EMPTY_KERNEL
from strata_core.runtime.memory import LINE, Memory
from strata_core.util.sizes import round_up

Fetches = Mapping[Buffer, ops.Copy]  # by the buffer that operations name


def _bytes_of(weights: Sequence[Weight]) -> int:
    return sum(round_up(weight.tensor.nbytes, LINE) for weight in weights)


def layers_for_ram(weights: Sequence[Weight], room: int) -> list[list[Weight]]:
    """Returns the matrices of the fewest first layers without which the rest fit in `room`, or none if none will do."""
    by_layer = defaultdict[int, list[Weight]](list)
    for weight in weights:
        if weight.layer >= 0 and weight.data.dtype == "uint8":  # a matrix in the file's blocks
            by_layer[weight.layer].append(weight)
    layers, total = [by_layer[layer] for layer in sorted(by_layer)], _bytes_of(weights)
    sizes = list(map(_bytes_of, layers))
    fitting = (n for n in range(len(layers) + 1) if total - sum(sizes[:n]) + max(sizes[:n], default=0) <= room)
    return layers[: next(fitting, 0)]


def allocate_in_ram(memory: Memory, layers: Sequence[Sequence[Weight]]) -> tuple[list[Weight], Fetches]:
    """Gives these matrices their addresses. Returns their pinned copies, still to be filled, and the fetches."""
    if not layers:
        return [], {}
    staging = memory.allocate(max(map(_bytes_of, layers)), "staging for dense weights")
    pinned, fetches = [], {}
    for layer in layers:
        for weight, start in zip(layer, accumulate((_bytes_of([each]) for each in layer), initial=0), strict=False):
            weight.tensor.buffer.address, words = staging.address + start, -(-weight.tensor.nbytes // 4)
            pinned.append(weight._replace(tensor=Tensor((words,), "int32")))
            fetches[weight.tensor.buffer] = ops.Copy(pinned[-1].tensor, weight.tensor, words)
    return allocate_weights(memory, pinned, in_place=False, pinned=True), fetches


def fetches_for(operation: ops.Operation, fetches: Fetches) -> Iterator[ops.Operation]:
    """Yields the kernels that must come before an operation."""
    named = dict.fromkeys(tensor.buffer for tensor in ops.tensors_in(operation))
    if copies := [fetches[buffer] for buffer in named if buffer in fetches]:
        yield from copies
        yield EMPTY_KERNEL  # a kernel may load its weights while the one before it runs
