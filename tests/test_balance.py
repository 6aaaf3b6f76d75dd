"""STRATA_CPU_SHARE=auto on simulated machines."""

import numpy as np
import pytest

from strata_core.cache.balance import Balance, Errands

LINK, BESIDE_THE_LINK, EXTRA_KERNELS = 60e-6, 2e-3, 0.15e-3  # seconds


def speed_up(cpu, mean_misses, stall=0.0, steps=3000):
    """`cpu` is its time for an expert. One shared step in ten also stalls."""
    balance, rng, total, plain_total, shared = Balance(LINK), np.random.default_rng(0), 0, 0, 0
    for misses in rng.poisson(mean_misses, steps):
        share, plain = balance.window_share(1), BESIDE_THE_LINK + misses * LINK
        if balance.is_paused:
            balance.sit_out(1, plain)
            total, plain_total = total + plain, plain_total + plain
            continue
        host, shared = share * misses * cpu + stall * (rng.random() < 0.1), shared + bool(share)
        seconds = BESIDE_THE_LINK + EXTRA_KERNELS + max(host, (1 - share) * misses * LINK) if share else plain
        is_warm = not share or shared > 2
        balance.saw_step(1, misses, seconds if is_warm else None, Errands(share * misses, host) if share else None)
        total, plain_total = total + seconds, plain_total + plain
    return plain_total / total


@pytest.mark.parametrize("cpu", [LINK / 2, LINK, 4 * LINK])
def test_it_comes_close_to_the_best_share(cpu):
    best = (BESIDE_THE_LINK + 80 * LINK) / (BESIDE_THE_LINK + EXTRA_KERNELS + 80 / (1 / LINK + 1 / cpu))
    assert speed_up(cpu, 80) > 0.97 * best > 1


@pytest.mark.parametrize(("cpu", "misses", "stall"), [(100 * LINK, 80, 0), (LINK, 0.5, 0), (LINK, 20, 0.03)])
def test_a_slow_cpu_few_misses_or_a_busy_host_lose_under_three_percent(cpu, misses, stall):
    assert 0.97 < speed_up(cpu, misses, stall) < 1.01


def test_a_slow_cpu_is_found_out_in_its_first_step():
    assert speed_up(100 * LINK, 80, steps=400) > 0.97


def test_trials_that_fail_grow_rare_until_one_succeeds():
    balance, pauses = Balance(LINK), []
    balance.saw_step(1, 80, BESIDE_THE_LINK + 80 * LINK, None)
    for steps_that_gain in (0, 0, 0, 20):
        for _ in range(steps_that_gain):
            balance.saw_step(1, 80, BESIDE_THE_LINK + 40 * LINK, Errands(40, 40 * LINK))
        balance.saw_stall(0.01)
        pauses.append(0)
        while balance.is_paused:
            balance.sit_out(1, 0.3)
            pauses[-1] += 1
    assert pauses == [4, 7, 14, 4]


def test_a_stall_is_repaid():
    balance = Balance(LINK)
    balance.saw_stall(0.5)
    balance.sit_out(1, 0.5 / 0.03)
    assert balance.is_paused


def test_a_step_is_judged_against_its_own_kind():
    """The MTP head's steps have one token too, and take a fiftieth as long."""
    balance = Balance(LINK)
    balance.saw_step("model", 80, BESIDE_THE_LINK + 80 * LINK, None)
    for _ in range(3):
        balance.saw_step("head", 0, BESIDE_THE_LINK / 50, None)
    balance.saw_step("model", 80, BESIDE_THE_LINK + 40 * LINK, Errands(40, 40 * LINK))
    assert not balance.is_paused


@pytest.mark.parametrize(("cpu", "taken"), [(LINK / 2, 26), (LINK, 20), (10 * LINK, 3), (100 * LINK, 0)])
def test_a_prompt_gives_the_cpu_what_it_can_finish_beside_the_link(cpu, taken):
    balance, uses = Balance(LINK), np.repeat([1, 9], 20)
    balance.saw_layer(uses[:10], len(uses), 10 * cpu)
    assert balance.prompt_share(uses) == taken


def prompts_speed_up(cpu, stall=0.0, kept_waiting=0.0):
    """Over prompts of 48 layers. With a share, one layer in three stalls, and the host waits for a core."""
    balance, uses, total, plain = Balance(LINK), np.ones(50, int), 0, 48 * 50 * LINK
    for _ in range(200):
        seconds = waited = balance.shares_prompts * kept_waiting
        for layer in range(48):
            taken = balance.prompt_share(uses) if balance.shares_prompts else 0
            host = taken and taken * cpu + stall * (layer % 3 == 0)
            seconds += max(host, (len(uses) - taken) * LINK)
            if taken:
                balance.saw_layer(uses[:taken], len(uses), host)
        balance.saw_prompt(seconds, waited)
        total += seconds
    return 200 * plain / total


@pytest.mark.parametrize("trouble", [{"stall": 0.004}, {"kept_waiting": 0.09}])
def test_prompts_on_a_busy_host_lose_under_three_percent(trouble):
    assert prompts_speed_up(LINK, **trouble) > 0.97


def test_prompts_keep_their_share_through_small_waits_and_a_pause_of_the_steps():
    assert prompts_speed_up(LINK, kept_waiting=0.002) > 1.7
    balance = Balance(LINK)
    balance.saw_stall(0.5)
    assert balance.shares_prompts


def test_a_prompt_is_not_blamed_for_a_cold_start_or_without_a_share_and_steps_repay_it():
    balance, uses = Balance(LINK), np.ones(10, int)
    for is_shared in (True, False, True):
        assert balance.shares_prompts
        if is_shared:
            balance.saw_layer(uses, 20, 0.05)
        balance.saw_prompt(0.1, kept_waiting=0.002)
    assert not balance.shares_prompts
    balance.saw_step(1, 0, 6.0, None)
    assert balance.shares_prompts


def test_a_lone_bad_prompt_is_repaid_by_the_time_before_it_and_a_second_is_not(caplog):
    balance, uses, verdicts = Balance(LINK), np.ones(10, int), []
    for seconds_decoding, cpu in ((0.0, LINK), (4.0, 0.03), (0.0, 0.03)):
        balance.sit_out(1, seconds_decoding)
        balance.saw_layer(uses, 20, cpu)
        with caplog.at_level("DEBUG", "strata"):
            balance.saw_prompt(0.1, kept_waiting=0.0)
        verdicts.append(balance.shares_prompts)
    assert verdicts == [True, True, False]
    assert caplog.messages[-1] == "the CPU's share of prompts lost 28.8 ms, and pauses for 5.66 s"
