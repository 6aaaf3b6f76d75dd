"""Seeded histories of a cache, against the policy's model, the file's bytes and a full cache."""

from itertools import islice

import numpy as np
import pytest

import strata_core as strata
from strata_core.experts.policy import PolicyModel
from strata_core.ops import MAX_GEMV_TOKENS
from strata_core.runtime.command_list import Join
from support.slots import check_slots
from support.tiny_models import write_experts

LAYERS, EXPERTS, TOP_K, HIDDEN = 3, 12, 3, 64
ACTIONS = {"window": 0.6, "prompt": 0.2, "failure": 0.08, "bad input": 0.06, "close": 0.06}


def random_call(rng, tokens):
    ids = np.minimum(rng.geometric(0.2, (tokens, TOP_K)) - 2, EXPERTS - 1)  # with repeats, and -1
    return int(rng.integers(LAYERS)), rng.standard_normal((tokens, HIDDEN), np.float32), ids, rng.random(ids.shape)


def fail_part_way(experts, call, count, monkeypatch):
    """Runs the first `count` of the call's operations, or all if it has fewer, and is then interrupted."""
    executor, cache = experts._executor, experts._memory.cache

    def interrupted(program, tokens):
        with cache.changing():
            if not program.is_prefill:
                cache.refill()
            cache.queues.main.run(
                op for op in islice(executor.kernels(program, tokens), count) if not isinstance(op, Join)
            )
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(executor, "run", interrupted)
        experts(*call)


@pytest.mark.parametrize("seed", range(4))
def test_no_history_changes_a_result_or_loses_a_slots_bytes(backend_name, tmp_path, settings, monkeypatch, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "m.gguf"
    write_experts(path, layers=LAYERS, experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, expert_width=32)
    with strata.open_experts(path, backend_name, "100%") as full:
        settings(REGISTER_MAPPING=int(seed != 1), REFILL_PARTS=seed % 2, PROMPT_WAVE=1 + seed)
        for _ in range(3):
            slots, streams = int(rng.integers(TOP_K, 20)), seed == 2
            model = PolicyModel(LAYERS, EXPERTS, slots)
            with strata.open_experts(path, backend_name, slots, ssd_streaming=streams, prefill=16) as experts:
                while (action := rng.choice(list(ACTIONS), p=list(ACTIONS.values()))) != "close":
                    is_prefill = action == "prompt" or (action == "failure" and rng.random() < 0.5)
                    call = random_call(rng, rng.integers(*(9, 30) if is_prefill else (1, MAX_GEMV_TOKENS + 1)))
                    if action == "failure":
                        fail_part_way(experts, call, rng.integers(1, 9), monkeypatch)
                        model = PolicyModel(LAYERS, EXPERTS, slots)  # the next call starts afresh
                    elif action == "bad input":
                        with pytest.raises(strata.StrataError, match="out of range"):
                            experts(*call[:2], call[2] + EXPERTS + 1, call[3])
                    else:
                        assert np.array_equal(experts(*call), full(*call))
                    if action == "prompt" and model and np.sum(model.slot_of >= 0) < slots:
                        model = None  # a prompt leaves experts in empty slots, which the model does not follow
                    if action == "window" and model:
                        for wave in experts._memory.cache.decode_waves(call[0], call[2].size):
                            model.visit(call[0], call[2], wave)
                    if rng.random() < 0.5:  # looking refills the staging slots, so some must last into the next call
                        table = check_slots(experts)
                        assert not model or np.array_equal(table, model.slot_of)
