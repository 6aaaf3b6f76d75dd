"""The workloads of real use: a conversation that grows long, and several sequences.

Their ids are given, not generated. benchmarks/llama_workloads.cpp feeds llama.cpp the same ids at the same positions.
"""

from collections.abc import Collection
from dataclasses import dataclass
from statistics import median

from strata_core.cli.stopwatch import Stopwatch

TRACE_STEPS = 8192  # of the timing model; the ids wrap round them
_TURNS, _ANSWER = 5, 8  # after each turn, so many tokens are decoded untimed
_SEQUENCE_STRIDE, _SEQUENCE_PROMPT, _SEQUENCE_WARM_UP, _SEQUENCE_STEPS = 1000, 256, 32, 96


@dataclass(frozen=True)
class _Stage:
    """A stretch of the conversation. It keeps its positions when the stages before it are left out."""

    start: int
    tokens: int  # of a step
    steps: int
    kind: str  # turn, prefill or decode
    warm_up: int = 0  # so many of the tokens before `start` are decoded, untimed

    @property
    def end(self) -> int:
        return self.start + self.steps * (self.tokens + (_ANSWER if self.kind == "turn" else 0))


_STAGES = {
    "turn24": _Stage(1152, 24, _TURNS, "turn", warm_up=640),
    "long_prompt": _Stage(1312, 32768 - 1312, 1, "prefill"),
    "deep_decode": _Stage(32832, 1, 256, "decode", warm_up=64),
    "deep_window4": _Stage(33088, 4, 64, "decode"),
    "deep_turn24": _Stage(33344, 24, _TURNS, "turn"),
    "deep_turn200": _Stage(33504, 200, _TURNS, "turn"),
}
_SEQUENCES = {"parallel4": 4, "parallel8": 8}
REAL_USE = (*_STAGES, *_SEQUENCES)


def real_use_context(names: Collection[str]) -> int:
    needs = {name: stage.end for name, stage in _STAGES.items()}
    needs |= dict.fromkeys(_SEQUENCES, _SEQUENCE_PROMPT + _SEQUENCE_WARM_UP + _SEQUENCE_STEPS)
    return max((needs.get(name, 0) for name in names), default=0)


def real_use_sequences(names: Collection[str]) -> int:
    return max((_SEQUENCES.get(name, 1) for name in names), default=1)


class _Sequence:
    """A sequence that starts from an empty context, with id p at position p. Its methods return seconds."""

    def __init__(self, watch: Stopwatch) -> None:
        self._watch = watch
        watch.empty_context()

    def _ids(self, ahead: int, count: int) -> list[int]:
        first = self._watch.length + ahead
        return [token % TRACE_STEPS for token in range(first, first + count)]

    def prefill(self, tokens: int) -> float:
        return self._watch.time_prompt(self._ids(0, tokens))

    def decode(self, tokens: int, steps: int) -> float:
        return self._watch.time_batches([self._ids(step * tokens, tokens) for step in range(steps)])

    def turn(self, tokens: int) -> float:
        seconds = self.prefill(tokens)
        self.decode(1, _ANSWER)
        return seconds


def _run_stage(watch: Stopwatch, conversation: _Sequence, name: str, stage: _Stage) -> None:
    if missing := stage.start - stage.warm_up - watch.length:
        conversation.prefill(missing)
    conversation.decode(1, stage.warm_up)
    with watch.measuring(name, "ms" if stage.kind == "turn" else "tok/s") as result:
        if stage.kind == "turn":
            result["value"] = 1e3 * median(conversation.turn(stage.tokens) for _ in range(stage.steps))
        elif stage.kind == "prefill":
            result["value"] = stage.tokens / conversation.prefill(stage.tokens)
        else:
            result["value"] = stage.tokens * stage.steps / conversation.decode(stage.tokens, stage.steps)


def _run_sequences(watch: Stopwatch, name: str, count: int) -> None:
    """Decodes `count` sequences together, with a token of each in every step."""
    starts, timed = range(0, count * _SEQUENCE_STRIDE, _SEQUENCE_STRIDE), _SEQUENCE_PROMPT + _SEQUENCE_WARM_UP
    steps = [[(start + position) % TRACE_STEPS for start in starts] for position in range(timed + _SEQUENCE_STEPS)]
    sequences = watch.sequences(count)
    for index, sequence in enumerate(sequences):
        sequence.prefill([ids[index] for ids in steps[:_SEQUENCE_PROMPT]])
    watch.time_together(sequences, steps[_SEQUENCE_PROMPT:timed])
    with watch.measuring(name, "tok/s") as result:
        result["value"] = count * _SEQUENCE_STEPS / watch.time_together(sequences, steps[timed:])


def run_real_use(watch: Stopwatch, names: Collection[str]) -> None:
    conversation = _Sequence(watch)
    for name, stage in _STAGES.items():
        if name in names:
            _run_stage(watch, conversation, name, stage)
    for name, count in _SEQUENCES.items():
        if name in names:
            _run_sequences(watch, name, count)
