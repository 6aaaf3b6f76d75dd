"""What the engine needs of a model."""

from collections.abc import Sequence
from typing import Protocol

from strata_core import nn
from strata_core.nn import Step, Tensor
from strata_core.nn.step import TableLookup


class Layer(Protocol):
    def __call__(self, x: Tensor, step: Step) -> Tensor: ...


class MtpHead(Protocol):
    def draft(self, embedded: Tensor, step: Step, is_first: bool) -> Tensor:
        """Returns the hidden state after a token that the model has not read. `is_first` says that none came before."""


class Model:
    """A decoder. Its constructor names its weights, and calling it emits the operations of a forward pass."""

    embedding: nn.Embedding
    layers: Sequence[Layer]
    norm: nn.RMSNorm
    head: nn.Linear  # the engine applies it to the rows that need logits
    mtp: MtpHead | None = None

    @property
    def lookups(self) -> list[TableLookup]:
        """The tables whose rows are a step's inputs, with the token embedding first."""
        return [self.embedding.lookup]

    def __call__(self, step: Step) -> Tensor:
        """Returns the last hidden state, [tokens, hidden]."""
        x = self.embedding(step)
        for layer in self.layers:
            x = layer(x, step)
        return self.norm(x)
