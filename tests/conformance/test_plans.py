"""Where the cache lands, and how large it is, on each real device."""

import logging

import numpy as np
import pytest

import strata_core as strata
from strata_core.runtime.memory import Memory, NoRoomError
from strata_core.runtime.registry import choose_device
from support.arena import relative_error
from support.expert_oracle import expert_sum
from support.tiny_models import write_experts


def test_auto_survives_a_failed_allocation_and_a_named_size_does_not_shrink(backend_name, tmp_path, monkeypatch):
    path, allocate, limit = write_experts(tmp_path / "m.gguf"), Memory.allocate, 20 * 256 * 272

    def stingy(self, nbytes, purpose, pinned=False):
        if purpose == "expert cache" and nbytes > limit:
            raise NoRoomError("no room")
        return allocate(self, nbytes, purpose, pinned)

    monkeypatch.setenv("STRATA_REGISTER_MAPPING", "0")
    monkeypatch.setattr(Memory, "allocate", stingy)
    with strata.open_experts(path, backend_name) as experts:
        assert 18 <= experts._memory.plan.cache.slots <= 20
        call = np.ones((1, 256), np.float32), np.array([[0, 5, 9, 15]]), np.ones((1, 4), np.float32)
        assert relative_error(experts(1, *call), expert_sum(path, 1, *call)) < 0.03
    with pytest.raises(strata.StrataError, match="no room"):
        strata.open_experts(path, backend_name, 21)


def test_the_plan_names_the_device_that_was_chosen(backend_name, tmp_path, caplog):
    path, (_, device) = write_experts(tmp_path / "m.gguf"), choose_device(backend_name)
    with caplog.at_level(logging.INFO, "strata"), strata.open_experts(path, backend_name, 8, device=device.index):
        (line,) = (line for line in caplog.messages if line.startswith(f"{backend_name} on {device.name}: "))
    assert line.endswith("for 8 of 32 experts (25%)")
    with pytest.raises(strata.StrataError, match=f"has no device 99, only .*{device.index} "):
        strata.open_experts(path, backend_name, device=99)
