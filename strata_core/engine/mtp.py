"""Guesses the next tokens with the model's own drafting block."""

import numpy as np
from numpy.typing import NDArray

from strata_core.engine.sequence import Context
from strata_core.ops import MAX_GEMV_TOKENS

_NEGLIGIBLE = 16  # logits this far below the best are left out of the softmax, which would take as long as the block


def _probability(logits: NDArray[np.float32], best: int) -> float:
    close = logits[logits > logits[best] - _NEGLIGIBLE]
    return 1 / float(np.exp(close - logits[best]).sum()) if close.size else 0.0


class Mtp:
    def __init__(self, history: list[int], context: Context, confidence: float) -> None:
        """`history` may grow. When asked for a guess, `context` must hold all of it but its last token."""
        self._history, self._context, self._confidence = history, context, confidence

    def guess(self, most: int) -> list[int]:
        """A wrong token costs its experts, so a guess ends before the chance that all of it is right falls too low."""
        ids, chance = self._history[-1:], 1.0
        for _ in range(min(most, MAX_GEMV_TOKENS - 1)):
            logits = self._context.draft(ids)
            chance *= _probability(logits, best := int(logits.argmax()))
            if chance < self._confidence:
                break
            ids.append(best)
        return ids[1:]
