"""The interface through which a grammar or a reasoning budget limits what the sampler may pick."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    def allowed(self) -> NDArray[np.bool_] | None:
        """Returns which tokens may come next, [vocabulary], or None if all may."""

    def accept(self, token: int) -> None:
        """Takes the token that was picked. It returns at once, and the next mask is computed while the model runs."""
