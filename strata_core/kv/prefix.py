"""Keeps track of which tokens a sequence's cache holds, and how many of them a new prompt can reuse."""

from collections.abc import Sequence


class CachedTokens:
    """A KV cache can be cut back to any length. A recurrent state can only go back to its checkpoint."""

    def __init__(self, is_recurrent: bool) -> None:
        self.ids: list[int] = []
        self.checkpoint = 0  # the tokens that the saved recurrent state has seen; 0 if there is none
        self._is_recurrent = is_recurrent
        self.prefilled = 0  # only these first tokens may serve another prompt, since decode rounds differently

    def mark_prefilled(self, first: int) -> None:
        """Notes that a prefill of the tokens from `first` on has finished."""
        if self.prefilled == first:
            self.prefilled = len(self.ids)

    def reusable(self, prompt: Sequence[int]) -> int:
        """Returns how many of a prompt's first tokens need no prefill. The last always does, for its logits."""
        most = min(self.prefilled, len(prompt) - 1)
        shared = next((index for index in range(most) if self.ids[index] != prompt[index]), most)
        if not self._is_recurrent:
            return shared
        return self.checkpoint if self.checkpoint <= shared else 0

    def truncate(self, length: int) -> None:
        if length < self.checkpoint:
            self.checkpoint = 0
        self.prefilled = min(self.prefilled, length)
        del self.ids[length:]
