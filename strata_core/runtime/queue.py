"""Launches kernels one by one, for work whose shape the host learns as it goes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata_core.ops import Copy, Operation, layout
from strata_core.ops.tensor import Tensor
from strata_core.runtime.backend import Backend
from strata_core.runtime.interface import Runtime
from strata_core.runtime.memory import device_errors

_MAILBOX_WORDS = 1 << 17  # the tables of several prefills, so that it is seldom waited for


class Timed(NamedTuple):
    operation: Operation
    start: object  # the runtime's stamps
    end: object


class Queue:
    """An in-order queue on the device: a CUDA or HIP stream, or a SYCL queue."""

    def __init__(self, backend: Backend, runtime: Runtime) -> None:
        self._backend, self.runtime = backend, runtime
        self._mailbox = backend.memory.allocate_pinned((_MAILBOX_WORDS,), np.int32, "tables on their way")
        self._posted = 0
        self.log: list[Timed] | None = None  # while it is a list, every operation is timed

    def submit(self, operation: Operation) -> None:
        with device_errors():
            if callable(code := self._backend.code_for(operation)):
                self.runtime.synchronise()
                code()
            elif self.log is None:
                code.enqueue(self.runtime, layout.pack(operation))
            else:
                packed, start = layout.pack(operation), self.runtime.stamp()
                code.enqueue(self.runtime, packed)
                self.log.append(Timed(operation, start, self.runtime.stamp()))

    def run(self, operations: Iterable[Operation]) -> None:
        """Queues each kernel before it asks for the next, so a generator may look at results, or use another queue."""
        for operation in operations:
            self.submit(operation)
        self.synchronise()

    def send(self, target: Tensor, words: NDArray[np.integer]) -> None:
        """Copies a small table to the device, in its turn, and does not wait."""
        if self._posted + words.size > _MAILBOX_WORDS:
            self.synchronise()  # never rewrite what the device may still be reading
        letter = self._mailbox[self._posted : self._posted + words.size]
        letter[:] = words.ravel()
        self._posted += words.size
        self.submit(Copy(Tensor.of(letter), target, words.size))

    def follow(self, other: "Queue") -> None:
        """Makes later operations wait for those that `other` has been given so far."""
        if other.runtime is not self.runtime:
            with device_errors():
                self.runtime.follow(other.runtime)

    def synchronise(self) -> None:
        with device_errors():
            self.runtime.synchronise()
        self._posted = 0


class Queues(NamedTuple):
    main: Queue
    copy: Queue  # fetches experts over PCIe beside the main queue's arithmetic


def open_queues(backend: Backend) -> Queues:
    main, copy = backend.runtimes()
    return Queues(Queue(backend, main), Queue(backend, copy))
