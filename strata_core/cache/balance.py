"""How much of the misses the CPU takes under STRATA_CPU_SHARE=auto, from what this machine has been seen to do."""

import logging
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_FIRST_COST = 7  # until it has been measured, the CPU is taken to be this many times slower than the link
_LEAST_SHARE = 1 / 16  # of a window; with less, the CPU would go unmeasured
_FORGIVING = 0.999  # of its cost, for each of a prompt's layers in which it was given nothing, for the same reason
_MEMORY = 0.9  # of a rate, from one measurement to the next
_PLAIN_EVERY = 64  # steps; one of them goes without the share, to show what it gains
_IDLE = 0.5  # of a plain step's time, what the next can be trusted to last
_UNSEEN = 0.06  # of a shared step, the cost that its time leaves out: bookkeeping, and declined experts that miss again
_REPAID = 100  # a loss is followed by this many times as long without the share
_MOST_REPAID = 3200  # it doubles to this with each trial that fails, since some of a trial's cost falls on other steps
_MOST_CREDIT, _MOST_DEBT, _LONGEST_PAUSE = 0.02, 0.001, 60.0  # seconds; the last repays a whole stall
_TOKEN_WORK = 0.25  # what each of an expert's further tokens costs the CPU, beside the first, which reads the weights
_PROMPT_LOAD = 0.9  # the CPU aims to end this far into the link's time, so that the next layer is queued by then
_CROWDING = 0.25  # of the link's time for an expert, what it loses in the host's memory to each that the CPU reads


class Errands(NamedTuple):
    """What the CPU did in one step."""

    experts: float
    seconds: float


@dataclass
class _Rate:
    work: float = 0.0
    seconds: float = 0.0

    def add(self, work: float, seconds: float) -> None:
        self.work, self.seconds = _MEMORY * self.work + work, _MEMORY * self.seconds + seconds

    def cost(self, link_seconds: float) -> float:
        """Of a unit of work, beside a link that takes this long for one."""
        return self.seconds / self.work if self.work else _FIRST_COST * link_seconds


@dataclass
class _Ledger:
    subject: str
    credit: float = 0.0  # seconds that the share has gained of late
    pause: float = 0.0  # and that it must sit out; below 0, those that have passed since the last pause
    repaid: int = _REPAID

    def gain(self, seconds: float) -> None:
        self.credit = min(self.credit + seconds, _MOST_CREDIT)
        if self.credit == _MOST_CREDIT:
            self.repaid = _REPAID
        elif self.credit < -_MOST_DEBT:
            # Time that has already passed counts once, so a lone bad prompt in a long run costs no pause.
            lost, self.credit = -self.credit, 0.0
            self.pause = min(max(0.0, self.pause + self.repaid * lost), _LONGEST_PAUSE)
            self.repaid = min(2 * self.repaid, _MOST_REPAID)
            logging.getLogger("strata").debug(
                f"the CPU's share of {self.subject} lost {1e3 * lost:.1f} ms, and pauses for {self.pause:.2f} s"
            )


@dataclass
class _Record:
    """What is known of one kind of step."""

    cpu: _Rate = field(default_factory=_Rate)
    without_misses: deque[float] = field(default_factory=lambda: deque(maxlen=3))  # seconds, from plain steps
    last_plain: float = 0.0  # seconds
    since_plain: int = 0


class Balance:
    """The rates set the share. Whether there is one at all is judged by whole steps, against plain ones.

    That sees what the rates cannot: the cost of the extra kernels, and workers that take the cores of other threads.
    """

    def __init__(self, link_seconds: float) -> None:
        """The link takes this long for an expert."""
        self._link_seconds, self._kinds, self._prompts = link_seconds, defaultdict[Hashable, _Record](_Record), _Rate()
        # Few misses may pay in a prompt alone.
        self._steps_ledger, self._prompts_ledger = _Ledger("steps"), _Ledger("prompts")
        self._layers_gains: list[float] = []  # seconds, in the current prompt
        self._has_shared_a_prompt = False  # the first starts the workers, and is no guide

    @property
    def is_paused(self) -> bool:
        """Then steps go without a share, and are shown only to `sit_out`."""
        return self._steps_ledger.pause > 0

    def sit_out(self, kind: Hashable, seconds: float) -> None:
        self._steps_ledger.pause = max(0.0, self._steps_ledger.pause - seconds)
        self._prompts_ledger.pause -= seconds
        self._kinds[kind].since_plain = _PLAIN_EVERY  # what is known of plain steps is growing old

    def idle_seconds(self, kind: Hashable) -> float:
        """For which the host can work on something else during a plain step. It is 0 until one has been seen."""
        return _IDLE * self._kinds[kind].last_plain

    def window_share(self, kind: Hashable) -> float:
        record = self._kinds[kind]
        if not record.without_misses or record.since_plain >= _PLAIN_EVERY:
            return 0.0
        return max(_LEAST_SHARE, self._link_seconds / (self._link_seconds + record.cpu.cost(self._link_seconds)))

    def saw_step(self, kind: Hashable, misses: int, seconds: float | None, errands: Errands | None) -> None:
        """`seconds` is None if it did other work too, such as making its graph. A plain step has no `errands`."""
        record, on_the_link = self._kinds[kind], misses * self._link_seconds
        self._prompts_ledger.pause -= seconds or 0.0
        if errands and errands.experts:
            record.cpu.add(*errands)
        if seconds is None:
            if errands:  # it has lost at least what the CPU took beyond the link's time for everything
                self._steps_ledger.gain(min(0.0, on_the_link - errands.seconds))
        elif errands:
            record.since_plain += 1
            self._steps_ledger.gain(median(record.without_misses) + on_the_link - (1 + _UNSEEN) * seconds)
        else:
            record.last_plain, record.since_plain = seconds, 0
            record.without_misses.append(seconds - on_the_link)

    def saw_stall(self, seconds: float) -> None:
        self._steps_ledger.credit = 0.0
        self._steps_ledger.gain(-seconds)

    @property
    def shares_prompts(self) -> bool:
        return self._prompts_ledger.pause <= 0

    def prompt_share(self, uses: NDArray[np.integer]) -> int:
        """How many of a prompt's missing experts, which have these numbers of tokens in ascending order."""
        seconds = self._prompts.cost(self._link_seconds) * np.cumsum(_work(uses))
        taken = np.arange(1, len(uses) + 1)
        allowed = (_PROMPT_LOAD * (len(uses) - taken) + _CROWDING * taken) * self._link_seconds
        if not (count := int(np.count_nonzero(seconds <= allowed))):
            self._prompts.seconds *= _FORGIVING
        return count

    def saw_layer(self, uses: NDArray[np.integer], missing: int, seconds: float) -> None:
        """Of a prompt. The CPU took this long over some of its `missing` experts, which had these numbers of tokens."""
        self._prompts.add(float(_work(uses).sum()), seconds)
        self._layers_gains.append(min(len(uses) * self._link_seconds, missing * self._link_seconds - seconds))

    def saw_prompt(self, seconds: float, kept_waiting: float) -> None:
        """The thread that feeds the device was `kept_waiting` for a core, which is blamed on the share's workers."""
        self._prompts_ledger.pause -= seconds
        if gains := self._layers_gains:
            if self._has_shared_a_prompt:
                self._prompts_ledger.gain(sum(gains) - kept_waiting)
            self._layers_gains, self._has_shared_a_prompt = [], True


def _work(uses: NDArray[np.integer]) -> NDArray[np.floating]:
    return 1 + _TOKEN_WORK * (uses - 1.0)
