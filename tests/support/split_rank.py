"""One of two gloo ranks: split_rank.py FOLDER RANK. It makes the calls in calls.pt, and saves what came of each."""

import sys
import weakref
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from strata_core import StrataError
from strata_core.torch import split_experts

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", (folder / "meeting").as_uri(), timedelta(minutes=3), world_size=2, rank=rank)
group = weakref.ref(dist.group.WORLD)
import torch.distributed.nn  # noqa: E402  as Transformers does while it loads a model


def outcome(experts, call):
    before = experts.stats
    try:
        return {"y": experts(*call), **vars(experts.stats - before)}
    except StrataError as error:
        return {"error": str(error)}


calls = {name: by_rank[rank] for name, by_rank in torch.load(folder / "calls.pt").items()}
with split_experts(folder / "experts.gguf", "cpu", "50%") as experts:
    outcomes = {name: outcome(experts, call) for name, call in calls.items()}
    dist.destroy_process_group()
    outcomes["destroyed"] = {"is_freed": group() is None, **outcome(experts, calls["layer 0"])}
torch.save(outcomes, folder / f"rank{rank}.pt")
