"""`split_experts` on two gloo ranks, held to one process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import strata_core as strata
from support.oracles import import_oracle
from support.tiny_models import write_experts

torch = import_oracle("torch")
import_oracle("transformers")

from strata_core.torch import split_experts  # noqa: E402

RANK = Path(__file__).parent / "support" / "split_rank.py"
EXPERTS = 16


def call(ids, layer=0, dtype=torch.float32):
    ids, seeded = torch.as_tensor(ids), torch.Generator().manual_seed(0)
    x, weights = torch.randn(len(ids), 256, generator=seeded), torch.rand(ids.shape, generator=seeded)
    return layer, x.to(dtype), ids, weights.to(dtype)


EVERY_EXPERT = np.arange(EXPERTS).reshape(4, 4)
SOUND = {
    "layer 0": call(EVERY_EXPERT),
    "layer 1": call(EVERY_EXPERT, layer=1),
    "layer 0 again": call(EVERY_EXPERT),
    "a prompt": call(np.random.default_rng(0).integers(-1, EXPERTS, (40, 4))),
    "one rank idle": call([[0, 2, 2, -1]]),
    "narrow types": call(EVERY_EXPERT.astype(np.uint8), dtype=torch.bfloat16),
    "no tokens": call(np.zeros((0, 4), np.int64)),
}
REFUSED = {
    "too high an id": (call([[0, 17]]), call([[0, 17]]), "expert id 17 is out of range"),
    "too low an id": (call([[0, -3]]), call([[0, -3]]), "expert id -3 is out of range"),
    "other experts": (call([[0, 1]]), call([[0, 3]]), "the ranks' calls differ at layer 0"),
    "other tokens": (call([[0, 1]]), call([[0, 1], [0, 0]]), "the ranks' calls differ at layer 0"),
    "other layers": (call([[0, 1]]), call([[0, 1]], layer=1), "the ranks' calls differ"),
    "an array": (*[(0, [[0.0] * 256], *call([[0, 1]])[2:])] * 2, "x must be a PyTorch tensor, not list"),
    "float ids": (call([[0.0, 1.0]]), call([[0.0, 1.0]]), "expert_ids must hold integers"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    rng = np.random.default_rng(0)  # a bias that was added on every rank would show
    biases = {f"blk.0.ffn_{part}_exps.bias": rng.standard_normal((EXPERTS, 256), np.float32) for part in ("up", "down")}
    write_experts(folder / "experts.gguf", "gpt-oss", experts=EXPERTS, extra_tensors=biases)
    return folder


@pytest.fixture(scope="module")
def outcomes(folder):
    calls = {name: (both, both) for name, both in SOUND.items()} | {name: case[:2] for name, case in REFUSED.items()}
    torch.save(calls | {"afterwards": calls["layer 0"]}, folder / "calls.pt")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, RANK, folder, rank], env=loopback) for rank in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in "01"]


def test_both_ranks_get_the_sum_of_one_process(folder, outcomes):
    with strata.open_experts(folder / "experts.gguf", "cpu") as experts:
        for name, (layer, x, ids, weights) in (SOUND | {"afterwards": SOUND["layer 0"]}).items():
            first, second = (outcome[name]["y"] for outcome in outcomes)
            expected = experts(layer, x.float().numpy(), ids.numpy(), weights.float().numpy())
            assert torch.equal(first, second), name
            np.testing.assert_allclose(first, expected, rtol=1e-5, atol=1e-5, err_msg=name, strict=True)


def test_half_the_slots_hold_a_ranks_whole_share(outcomes):
    for outcome in outcomes:
        counts = [(outcome[name]["hits"], outcome[name]["misses"]) for name in ("layer 0", "layer 1", "layer 0 again")]
        assert counts == [(0, EXPERTS // 2), (0, EXPERTS // 2), (EXPERTS // 2, 0)]


def test_a_bad_call_is_refused_on_both_ranks(outcomes):
    for name, (_, _, message) in REFUSED.items():
        assert all(message in outcome[name].get("error", "") for outcome in outcomes), name


def test_nothing_keeps_a_destroyed_group_whose_threads_could_abort_the_exit(outcomes):
    expected = {"is_freed": True, "error": "the process group of these experts has been destroyed"}
    assert [outcome["destroyed"] for outcome in outcomes] == [expected] * 2


def test_it_needs_a_process_group(folder):
    with pytest.raises(strata.StrataError, match="after init_process_group"):
        split_experts(folder / "experts.gguf")
