"""The public surface, and what the queue does with HIP. test_interpreted.py runs these on the stand-in runtime."""

import gc
from dataclasses import replace

import numpy as np
import pytest
from rocm import stand_in

import strata_core as strata
from strata_core.runtime.registry import open_backend
from strata_core.util.errors import BackendError
from strata_core.weights.reference import dequantise, random_blocks
from strata_core.weights.types import TYPES
from support.arena import exactly_quantisable, relative_error
from support.expert_oracle import expert_sum
from support.reference_model import reference_logits
from support.tiny_models import write_experts, write_model


@pytest.mark.parametrize("graphs", [1, 0])
def test_a_replayed_gemv_follows_its_input_and_close_returns_everything(hip, monkeypatch, graphs):
    monkeypatch.setenv("STRATA_GRAPHS", str(graphs))
    rng, replays = np.random.default_rng(0), hip.calls["hipGraphLaunch"]
    blocks = random_blocks(TYPES["Q4_K"], 13, 512, rng)
    with strata.Linear(blocks, "Q4_K", backend="rocm") as linear:
        for x in exactly_quantisable(rng, 3, 2, 512):
            assert relative_error(linear(x), x @ dequantise(blocks, "Q4_K").astype(np.float64).T) < 2e-5
    gc.collect()
    assert hip.calls["hipGraphLaunch"] - replays == 2 * graphs
    assert not (hip.allocations or hip.pinned or hip.graphs)


@pytest.mark.parametrize("may_register", [True, False])
def test_misses_come_from_the_mapping_or_else_a_pinned_copy(hip, tmp_path, monkeypatch, caplog, may_register):
    monkeypatch.setattr(hip, "may_register", may_register)
    caplog.set_level("INFO")
    path, rng = write_experts(tmp_path / "m.gguf", layers=1), np.random.default_rng(0)
    with strata.open_experts(path, "rocm", 4) as experts:
        for ids in ([[3, 9]], [[9, 1]]):
            call = rng.standard_normal((1, 256), np.float32), np.array(ids), rng.random((1, 2), np.float32)
            assert relative_error(experts(0, *call), expert_sum(path, 0, *call)) < 0.03
        assert (experts.stats.hits, experts.stats.misses) == (1, 3)
        assert bool(hip.registered) == may_register != ("copied to pinned memory" in caplog.text)
    assert not (hip.registered or hip.pinned or hip.last_error)


def test_a_whole_model_matches_the_reference_with_its_copies_on_a_second_stream(hip, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STRATA_PREFILL_TIMING", "1")
    sizes = {"layers": 1, "hidden": 64, "expert_width": 32, "experts": 8, "top_k": 2, "heads": 2, "kv_heads": 1}
    path, ids = write_model(tmp_path / "m.gguf", **sizes, types={"": "F16", "ffn_gate_inp": "F16"}), [5, 200]
    with strata.load(path, "rocm", "25%", max_context=64) as model:
        assert relative_error(model.logits(ids), reference_logits(path, ids)) < 2e-3
    assert hip.calls["hipStreamWaitEvent"] and not hip.events
    assert "PCIe busy" in capsys.readouterr().err


def test_a_refused_allocation_leaves_no_error_behind(hip):
    with open_backend("rocm") as backend, pytest.raises(BackendError, match="no room"):
        backend.memory.allocate(stand_in.TOTAL_BYTES + 1, "a test")
    assert not hip.last_error


@pytest.mark.parametrize("host", [stand_in.TOTAL_BYTES // 4, stand_in.TOTAL_BYTES * 4])
def test_unified_memory_is_counted_once(monkeypatch, host):
    monkeypatch.setattr(stand_in, "DEVICE", replace(stand_in.DEVICE, unified_memory=True))
    monkeypatch.setattr("strata_core.runtime.host_memory.available_bytes", lambda: host)
    with open_backend("rocm") as backend:
        assert backend.memory.free_bytes() == min(host, stand_in.TOTAL_BYTES)
