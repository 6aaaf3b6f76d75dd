"""What STRATA_CPU_SHARE=auto decides, given the times that it is told."""

import numpy as np
import pytest

from strata_core.experts.offload import policy as module
from strata_core.experts.offload.policy import OffloadPolicy

PCIE, LAYERS = 60e-6, 48  # seconds for an expert of Qwen3-30B-A3B


def after(steps, misses, cpu_seconds=None, policy=None, kind=1):
    policy = policy or OffloadPolicy(PCIE)
    for _ in range(steps):
        policy.saw_decode(kind, LAYERS, misses, *((10, 10 * cpu_seconds) if cpu_seconds else (0, 0)))
    return policy


@pytest.mark.parametrize(("slowness", "fraction"), [(1, 1 / 2), (3, 1 / 4), (1 / 3, 3 / 4)])
def test_the_cpu_and_pcie_finish_together(slowness, fraction):
    assert after(20, 70, slowness * PCIE).decode_fraction(1) == pytest.approx(fraction)


def test_only_steps_that_miss_often_are_offloaded():
    assert not OffloadPolicy(PCIE).pays(1)
    assert not after(50, 15).pays(1)
    policy = after(50, 70)
    assert policy.pays(1) and not policy.pays("another kind of step")
    assert not after(50, 5, policy=policy).pays(1)


def test_a_slow_cpu_is_left_out_and_later_tried_again():
    policy = after(20, 70, 20 * PCIE)
    assert not after(100, 70, policy=policy).pays(1)
    assert after(2000, 70, policy=policy).pays(1)


def test_a_pause_ends(monkeypatch):
    policy, now = OffloadPolicy(PCIE), 100
    monkeypatch.setattr(module, "monotonic", lambda: now)
    assert not policy.is_paused
    policy.pause(0.01)
    assert policy.is_paused
    now += 1
    assert not policy.is_paused


def test_only_late_steps_in_a_row_pause_offloading():
    policy = OffloadPolicy(PCIE)
    for is_late in (True, False, True):
        policy.saw_answer(is_late, 10)
        assert not policy.is_paused
    policy.saw_answer(True, 10)
    assert policy.is_paused


def test_prefill_gives_the_cpu_what_it_can_finish_while_pcie_brings_the_rest():
    policy, singles = OffloadPolicy(PCIE), np.ones(40, int)
    policy.saw_prefill(singles[:10], 10 * 2.9 * PCIE)
    assert policy.prefill_count(singles) == 10
    assert 0 < policy.prefill_count(9 * singles) < 5
    assert policy.prefill_count(singles[:1]) == policy.prefill_count(singles[:0]) == 0


def test_prefill_gives_the_cpu_more_when_the_ring_is_slower_in_use_than_at_load():
    policy, singles = OffloadPolicy(PCIE), np.ones(40, int)
    policy.saw_prefill(singles[:10], 10 * 2.9 * PCIE)
    policy.saw_ring(30, 30 * 3 * PCIE)
    assert policy.prefill_count(singles) == 20


def test_one_slow_prefill_does_not_shut_the_cpu_out_for_ever():
    policy, singles = OffloadPolicy(PCIE), np.ones(40, int)
    policy.saw_prefill(singles[:1], 100 * PCIE)
    counts = [policy.prefill_count(singles) for _ in range(2000)]
    assert not counts[0] and counts[-1]
