"""A request for text and the pieces of its answer, whichever API carries them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from strata_core.engine.sampler import Sampling, TokenScore
from strata_core.text.conversation import Conversation, Part

Prompt = str | list[int] | Conversation


@dataclass(frozen=True)
class Query:
    prompts: Sequence[Prompt]
    sampling: Sampling
    max_tokens: int | None = None  # of each choice, which also ends when the context is full
    stops: Sequence[str] = ()
    choices: int = 1  # for each prompt
    top_logprobs: int | None = None  # how many alternatives come with each token's score; None asks for no scores
    echo: bool = False  # each choice starts with its prompt
    ignores_eos: bool = False


@dataclass
class Usage:
    """Counts of tokens, which grow as the answer does."""

    prompt: int = 0
    cached: int = 0  # of the prompt's
    generated: int = 0
    reasoning: int = 0  # of those generated


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length", "tool_calls"]
    stop: str | None = None  # the stop string that was met


@dataclass(frozen=True)
class Delta:
    """What one step adds to a choice. Choices come one after another, and the last delta of each has a `finish`."""

    index: int
    parts: Sequence[Part] = ()
    scores: Sequence[TokenScore] = ()
    finish: Finish | None = None
