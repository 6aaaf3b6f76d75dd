"""Operations that are recorded once and run many times."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from strata_core.ops import Operation
from strata_core.runtime.interface import Runtime
from strata_core.util.errors import BackendError


@dataclass(frozen=True)
class HostCallback(Operation):
    """No kernel, but Python that runs once the device has finished all that comes before it."""

    call: Callable[[], None]


@dataclass(frozen=True)
class Fork(Operation):
    """A compiled operation on a second runtime. It follows those before it; later ones wait only after a Join."""

    runtime: Runtime
    operation: Operation


class Join(Operation):
    """The end of a step, and the host's turn, imply one."""


class Step:
    """Operations in order. Compiled ones run together without Python, which comes between them where it must."""

    def __init__(self, runtime: Runtime, parts: Sequence[Callable[[], None]], segments: int, whole: Any = None) -> None:
        self._runtime = runtime
        self._parts = parts
        self.segments = segments  # 1 means that the host has no part in it
        self.whole: Any = whole if segments == 1 else None  # the binding's step, if that is all of it

    def run(self, meanwhile: Callable[[], None] | None = None) -> None:
        """Returns when the device has finished. The host does `meanwhile` while it would wait for that."""
        try:
            for part in self._parts:
                part()
                if meanwhile and part is self._parts[-1]:
                    meanwhile()
                self._runtime.synchronise()
        except RuntimeError as error:
            raise BackendError(str(error)) from None


class CommandCache:
    """Records each shape of call once, and keeps those used most recently.

    One cache serves one function, whose other state `variant` stands for.
    """

    def __init__(self, record: Callable[[Iterable[Operation]], Step], size: int) -> None:
        self._record, self._size = record, size
        self._steps: dict[Hashable, Step] = {}

    def get(self, operations: Callable[..., Iterable[Operation]], *shape: Hashable, variant: bool = False) -> Step:
        """The step of `operations(*shape)`."""
        key = shape, variant
        step = self._steps.pop(key, None) or self._record(operations(*shape))
        self._steps[key] = step
        if len(self._steps) > self._size:
            del self._steps[next(iter(self._steps))]
        return step
