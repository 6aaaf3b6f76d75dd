"""One stage of a model that is divided between devices: some layers, with their weights, KV cache and experts."""

import hashlib
from collections.abc import Callable, Sequence
from importlib import metadata

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.engine.division import Offer, Share
from strata_core.engine.model_memory import ModelMemory
from strata_core.engine.runner import ModelRunner, StepData
from strata_core.engine.stage_plan import StagePlan
from strata_core.experts.profiles.history import History
from strata_core.models.architectures import Network
from strata_core.runtime.backend import Backend
from strata_core.runtime.memory import host_view

Residual = Sequence[NDArray[np.int32]]  # what passes between two stages, each array [tokens, words]

_SAMPLED_BYTES = 256  # of each tensor, for a file's fingerprint


class StageRunner(ModelRunner):
    def receive(self, step: StepData, residual: Residual) -> None:
        """Copies the residual from the stage before, for the step that runs next."""
        self._memory.backend.synchronise()  # the last step must have read its own
        for link, rows in zip(self._pass_for(step).links.received, residual, strict=True):
            host_view(link)[: step.tokens] = rows

    def run(self, step: StepData, residual: Residual | None) -> Residual:
        """Runs a step, and returns the residual for the next stage, which is valid until this one's next step.

        `residual` is None for the first stage, and after `receive`.
        """
        if residual is not None:
            self.receive(step, residual)
        self._write_inputs(forward := self._pass_for(step), step)
        self._run(forward, step)
        if forward.links.sent:
            self._memory.backend.synchronise()
        return [host_view(link)[: step.tokens] for link in forward.links.sent]

    def can_follow(self, other: "StageRunner") -> bool:
        """Returns whether this device can wait for the other's events and read its pinned memory."""
        own, others = self._memory.backend, other._memory.backend
        is_alike = own.plugin is others.plugin and own.device.architecture == others.device.architecture
        return is_alike and own.binding is others.binding

    def launch(self, step: StepData, before: "StageRunner | None", then: Callable[[], None] | None) -> None:
        """Launches a decode step behind that of the stage `before`, and calls `then` without waiting for either."""
        forward, queue = self._pass_for(step), self._memory.queues.main
        self._write_inputs(forward, step)  # before the queue follows another, since this waits for the queue
        if before:
            queue.follow(before._memory.queues.main)
            for sent, received in zip(before._programs.decode.links.sent, forward.links.received, strict=True):
                queue.submit(ops.Copy(sent, received, step.tokens * sent.width))
        self._run(forward, step, then)


class Stage:
    """A stage while it is set up, in the order of these methods, and afterwards its `memory` and its `runner`."""

    memory: ModelMemory
    runner: StageRunner

    def __init__(self, backend: Backend, network: Network) -> None:
        self.backend, self.network = backend, network

    def fingerprint(self) -> str:
        """Tells apart the files, drafts and releases that two ranks may have. It reads a little of every tensor."""
        file = self.network.weights.file
        digest = hashlib.sha256(f"{metadata.version('strata-core')} {bool(self.network.model.mtp)}".encode())
        for shard in file.shards:
            tensors = [tensor for tensor in file.tensors.values() if tensor.shard is shard]
            digest.update(shard.data[: min((tensor.offset for tensor in tensors), default=shard.nbytes)].data)
            for tensor in tensors:
                start, nbytes = tensor.offset + tensor.nbytes // 2, min(_SAMPLED_BYTES, tensor.nbytes // 2)
                shard.expect(np.array([start]), nbytes)
                digest.update(shard.data[start : start + nbytes].data)
        return digest.hexdigest()

    def offer(self) -> Offer:
        return Offer.of(self.backend)

    def plan(self, share: Share, max_context: int | None, drafts: bool) -> StagePlan:
        self.memory = ModelMemory(self.backend, self.network, share.request, max_context, drafts, share)
        return self.memory.stage_plan

    def load(self, history: History, is_recurrent: bool) -> None:
        """`is_recurrent` says whether any stage has a state, since then none may repeat a step."""
        self.runner = StageRunner(self.memory, history)
        self.runner.is_recurrent = is_recurrent
