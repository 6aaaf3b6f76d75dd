"""Loads a command's model in two stages, so that a mistake is refused before anything is compiled or copied."""

from argparse import Namespace
from dataclasses import replace
from functools import cached_property

from strata_core.cli.options import memory_request
from strata_core.convert import default_model
from strata_core.engine.engine import Engine
from strata_core.engine.stage import Stage
from strata_core.experts.plan import plan_cache
from strata_core.experts.profiles.history import open_history
from strata_core.experts.profiles.recording import Recording
from strata_core.models.architectures import DraftModel, chosen_draft, read_network
from strata_core.runtime.registry import open_backends
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import InputError
from strata_core.weights.experts import ExpertSet
from strata_core.weights.hub import open_model

_RAISE = "raise --max-context"


class PendingModel:
    """A model that is checked and mapped, but not loaded. A command checks its input against it, then calls `load`."""

    def __init__(
        self,
        arguments: Namespace,
        draft: str = "off",
        draft_model: DraftModel = None,
        parallel: int = 1,
        conversation_bytes: int | None = 0,
    ) -> None:
        """By default the model is for one conversation. The last two are as in `Request`."""
        self._device, self._draft = (arguments.backend, arguments.device), chosen_draft(draft, draft_model)
        self._request = replace(memory_request(arguments), parallel=parallel, conversation_bytes=conversation_bytes)
        # An absent backend should not be found out only after a long download.
        self._backends = open_backends(*self._device) if arguments.model is None else None
        self._ranks = arguments.ranks
        with_mtp = draft == "mtp" and draft_model is None
        self.file = open_model(default_model() if arguments.model is None else arguments.model, with_mtp)
        self.network = read_network(self.file, self._draft, draft_model)
        self._history = open_history(
            self.file, self.network.profiled_experts, arguments.warm_from, arguments.expert_profile
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.file.metadata)

    @property
    def experts(self) -> ExpertSet:
        """The routed experts that a profile covers. A dense model is refused."""
        return self.network.profiled_experts or self.network.weights.file_experts

    def record(self) -> Recording:
        """Returns a recording of the run's routing, and starts one even if no file is to hold it."""
        recording = self._history.recording or Recording(self.experts, self.file.path.name)
        self._history = replace(self._history, recording=recording)
        return recording

    def load(self, max_context: int | None) -> Engine:
        with self.file:
            (*earlier, backend), budget = self._backends or open_backends(*self._device), self._request.expert_cache
            # The cache is made last, so refuse one that is too small now.
            if budget.unit != "auto" and self.network.experts:
                plan_cache(self.network.experts, budget, backend.device.max_allocation)
            return Engine(
                backend, self.network, self._request, max_context, self._history, self._draft, [*self._ranks, *earlier]
            )

    def stage(self) -> Stage:
        """Returns the model as a stage that rank 0 will plan and load."""
        (backend,) = self._backends or open_backends(*self._device)
        return Stage(backend, self.network)


def require_context(tokens: int, max_context: int, purpose: str, remedy: str = _RAISE) -> None:
    if tokens > max_context:
        raise InputError(f"{tokens:,} tokens {purpose} overflow the context of {max_context:,}: {remedy}")


def require_answer_room(tokens: int, limit: int | None, max_context: int, name: str, remedy: str = _RAISE) -> None:
    require_context(tokens, max_context, f"of {name}", remedy)
    if limit:  # the last token generated never enters the KV cache
        require_context(tokens + limit - 1, max_context, f"of {name} and answer", remedy)
