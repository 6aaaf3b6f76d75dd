"""Opens the routing that comes from an earlier run, and the recording that is kept for a later one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from strata_core.experts.profiles.ranking import read_ranking
from strata_core.experts.profiles.recording import Recording, requested_recording
from strata_core.weights.experts import ExpertSet, find_experts
from strata_core.weights.gguf_file import ModelFile

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class History:
    ranking: Sequence[tuple[int, int]] = ()  # layers and experts, hottest first
    recording: Recording | None = None

    def close(self) -> None:
        if self.recording:
            self.recording.close()


def open_history(
    file: ModelFile, experts: ExpertSet | None, warm_from: PathName | None, profile: PathName | None
) -> History:
    """A dense model has no `experts`, and is refused a profile."""
    if not experts and warm_from is None and profile is None:
        return History()
    experts = experts or find_experts(file)
    ranking = () if warm_from is None else read_ranking(warm_from, experts)
    return History(ranking, requested_recording(experts, file.path.name, profile))
