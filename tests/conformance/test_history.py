"""A run that records its routing, and one that starts from such a record."""

import numpy as np
import pytest

import strata_core as strata
from strata_core.experts.profiles.ranking import saved_profile
from support.slots import check_slots
from support.tiny_models import write_experts, write_model

SMALL = {"hidden": 64, "expert_width": 32}


def call_for(*ids):
    return np.ones((len(ids), 64), np.float32), np.array(ids), np.ones(np.shape(ids), np.float32)


@pytest.mark.parametrize("cache", [12, "100%"])
def test_a_model_records_prefill_and_decode_and_its_text_is_unchanged(backend_name, tmp_path, settings, cache):
    path = write_model(tmp_path / "m.gguf", heads=2, kv_heads=1, **SMALL)
    with strata.load(path, backend_name, cache, 64) as model:
        expected = list(model.generate(range(20), max_tokens=5))
    settings(EXPERT_HOTLIST=tmp_path / "hot.txt", PREFILL_STREAM_MIN=0)
    with strata.load(path, backend_name, cache, 64, expert_profile=tmp_path / "run.profile") as model:
        assert list(model.generate(range(20), max_tokens=5)) == expected
    profile = saved_profile(tmp_path / "run.profile")
    assert (profile.tokens.tolist(), profile.prompt_tokens.tolist()) == ([24, 24], [20, 20])
    rows = [line.split() for line in (tmp_path / "hot.txt").read_text().splitlines() if not line.startswith("#")]
    assert sum(int(row[2]) for row in rows) == 2 * 24 * 4
    assert sum(float(row[3]) for row in rows) == pytest.approx(2 * 24, rel=1e-3)  # a token's weights add up to 1


@pytest.mark.parametrize("ssd_streaming", [False, True])
def test_a_warm_start_hits_and_is_only_a_weak_prior(backend_name, tmp_path, ssd_streaming):
    path, profile = write_experts(tmp_path / "e.gguf", **SMALL), tmp_path / "run.profile"
    with strata.open_experts(path, backend_name, expert_profile=profile) as experts:
        for count in range(1, 9):  # expert 8 is the hottest
            experts(1, *call_for(range(8, 8 + count)))
    with strata.open_experts(path, backend_name, 6, warm_from=profile, ssd_streaming=ssd_streaming) as experts:
        assert np.flatnonzero(check_slots(experts)[1] >= 0).tolist() == list(range(8, 14))
        experts(1, *call_for([12]))
        experts(0, *call_for([0, 1]))
        assert (experts.stats.hits, experts.stats.misses) == (1, 2)
        assert np.flatnonzero(check_slots(experts)[1] >= 0).tolist() == [8, 9, 10, 12]
