"""Timing the file's mapping against the device's own memory."""

import pytest

from strata_core.engine import placement
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile
from support.tiny_models import write_experts


@pytest.mark.parametrize(("slowdown", "is_slow"), [(1.05, False), (3, True)])
def test_both_kinds_of_memory_are_timed_and_given_back(backend, tmp_path, monkeypatch, slowdown, is_slow):
    gemv_seconds, times = placement._gemv_seconds, [slowdown, 1]

    def scripted(*arguments):
        assert gemv_seconds(*arguments) > 0
        return times.pop(0)

    with ModelFile(write_experts(tmp_path / "e.gguf", types={"": "Q8_0"})) as file:
        sample = find_experts(file).largest_tensor
    with backend.memory.mapped_briefly(sample.data) as address:
        if not address:
            pytest.skip("this device cannot read a file's mapping")
    monkeypatch.setattr(placement, "_gemv_seconds", scripted)
    assert placement.mapping_is_slow(backend, sample) == is_slow
    assert not times and not backend.memory.taken() and backend.memory.map(sample)
