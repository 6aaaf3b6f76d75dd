"""Work space for layers that never run at the same time."""

from collections.abc import Callable
from functools import partial

from strata_core.runtime.memory import Memory
from strata_core.util.sizes import round_up

Take = Callable[[int], int]  # from a number of bytes to their address

_LINE = 256


def own_work_space(memory: Memory) -> Take:
    return partial(memory.allocate, purpose="work space")


class Overlay:
    """Each layer lays its buffers over those of the layers before it, and takes more only where they have no room.

    So nothing in them outlasts the joint that follows a layer.
    """

    def __init__(self, memory: Memory) -> None:
        self._take_more = own_work_space(memory)
        self._blocks: list[tuple[int, int]] = []  # each one's size and address

    def for_a_layer(self) -> Take:
        gaps = list(self._blocks)

        def take(nbytes: int) -> int:
            nbytes = round_up(max(nbytes, 1), _LINE)
            if not (fitting := [gap for gap in gaps if gap[0] >= nbytes]):
                self._blocks.append((nbytes, address := self._take_more(nbytes)))
                return address
            size, address = tightest = min(fitting, key=lambda gap: gap[0])
            gaps[gaps.index(tightest)] = size - nbytes, address + nbytes
            return address

        return take
