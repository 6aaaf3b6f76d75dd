"""Other libraries' arrays, on the device. They must give the bits of NumPy's, which other tests hold to oracles."""

import weakref

import numpy as np
import pytest

import strata_core as strata
from strata_core.runtime.arrays import library_of
from strata_core.runtime.memory import Memory
from strata_core.weights.reference import random_blocks
from strata_core.weights.types import TYPES
from support.array_libraries import open_library
from support.oracles import import_oracle
from support.tiny_models import write_experts

EXPERTS, TOP_K, HIDDEN = 16, 4, 256
STREAMS, STREAM_WIDTH, RANK = 3, 520, 16
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.fixture(params=["torch", "native"])
def library(request, backend_name):
    return open_library(request.param, backend_name)


@pytest.fixture
def streams(library):
    if not library.has_streams:
        pytest.skip("needs a GPU's streams")
    return library


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_experts(tmp_path_factory.mktemp("arrays") / "experts.gguf", layers=2, types={"": "Q8_0"})


@pytest.fixture
def linear(backend_name, rng):
    with strata.Linear(random_blocks(TYPES["Q8_0"], 70, 1056, rng), "Q8_0", backend=backend_name) as opened:
        yield opened


@pytest.fixture
def experts(backend_name, path):
    with strata.open_experts(path, backend_name, "50%") as opened:
        yield opened


def exact(rng, *shape):
    """Numbers that every type of float holds."""
    return rng.integers(-128, 128, shape).astype(np.float32) / 64


def routed(rng, tokens):
    return exact(rng, tokens, HIDDEN), rng.integers(0, EXPERTS, (tokens, TOP_K)), exact(rng, tokens, TOP_K)


def assert_same(library, found, expected):
    assert isinstance(found, library.kind)
    np.testing.assert_array_equal(library.get(found), expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_linear_takes_each_float_and_any_number_of_tokens(library, linear, rng, dtype):
    for tokens in (1, 1, 1, 8, 0, 515):  # a step is captured the second time, and a chunk is 512
        x = exact(rng, tokens, 1056)
        assert_same(library, linear(library.put(x, dtype)), linear(x))


def test_views_are_read_where_they_lie(library, linear, rng):
    x = exact(rng, 9, 2200)
    on_device = library.put(x, "float16")
    for view in (np.s_[1:4, 3:1059], np.s_[::2, 1:2113:2]):
        assert_same(library, linear(on_device[view]), linear(x[view]))
    columns = exact(rng, 1056, 3)
    assert_same(library, linear(library.put(columns).T), linear(columns.T))


def test_nothing_passes_through_the_host_and_results_are_the_callers_own(library, linear, rng, monkeypatch):
    inputs = [exact(rng, 2, 1056) for _ in range(4)]
    expected = list(map(linear, inputs))
    monkeypatch.setattr(Memory, "copy", None)
    results = [linear(library.put(x)) for x in inputs]
    linear.close()
    for found, wanted in zip(results, expected, strict=True):
        assert_same(library, found, wanted)


@pytest.mark.parametrize("has_inject", [True, False])
def test_a_gated_residual_reads_and_writes(library, backend_name, rng, has_inject):
    width = STREAMS * STREAM_WIDTH
    matrices = exact(rng, RANK, width) / 32, exact(rng, width, RANK), exact(rng, STREAMS, width) / 32
    with strata.GatedResidual(
        exact(rng, width), *matrices[: 2 + has_inject], streams=STREAMS, backend=backend_name
    ) as gr:
        given = exact(rng, 19, STREAMS + 1, STREAM_WIDTH), exact(rng, 19, STREAM_WIDTH), exact(rng, 19, STREAMS)
        state, y, injection = map(library.put, given, ("float16", "float32", "float16"))
        ours, theirs = (state[:, 1:], y, injection), (given[0][:, 1:], *given[1:])
        found = *gr.read(ours[0]), gr.write(*ours), *gr.write_and_read(*ours)
        expected = *gr.read(theirs[0]), gr.write(*theirs), *gr.write_and_read(*theirs)
    for result, wanted in zip(found, expected, strict=True):
        assert result is None if wanted is None else assert_same(library, result, wanted) is None
    np.testing.assert_array_equal(library.get(state), given[0])


def test_ids_may_be_of_any_integer_type(library, experts, rng):
    for dtype in INTEGERS:
        x, ids, weights = routed(rng, 3)
        ids[1, 2] = 15 if dtype.startswith("u") else -1
        found = experts(1, library.put(x, "float16"), library.put(ids, dtype), library.put(weights))
        assert_same(library, found, experts(1, x, ids, weights))


@pytest.mark.parametrize(
    ("cache", "options", "variables"),
    [("auto", {}, {}), (6, {}, {}), (20, {}, {"REGISTER_MAPPING": 0}), (20, {"ssd_streaming": True}, {})],
    ids=["auto", "waves", "ring", "disk"],
)
def test_decode_and_prefill_alternate_through_every_tier(
    library, backend_name, path, rng, settings, cache, options, variables
):
    calls = [(index % 2, *routed(rng, tokens)) for index, tokens in enumerate((1, 1, 1, 1, 40, 1, 8, 9, 1, 1))]
    settings(**variables)
    with strata.open_experts(path, backend_name, cache, prefill=16, **options) as experts:
        expected, stats = [experts(*call) for call in calls], experts.stats
    with strata.open_experts(path, backend_name, cache, prefill=16, **options) as experts:
        found = [experts(layer, *map(library.put, arrays)) for layer, *arrays in calls]
        assert experts.stats == stats
    for result, wanted in zip(found, expected, strict=True):
        assert_same(library, result, wanted)


def test_no_choices_give_zeros(library, experts, rng):
    x, ids, weights = map(library.put, routed(rng, 2))
    assert_same(library, experts(0, x, ids[:, :0], weights[:, :0]), np.zeros((2, HIDDEN), np.float32))


@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize(("stray", "dtype"), [(16, "int32"), (-2, "int8"), (1 << 32, "int64"), (2**64 - 1, "uint64")])
def test_a_stray_id_is_reported_by_the_next_call_at_the_latest(library, experts, rng, tokens, stray, dtype):
    x, ids, weights = routed(rng, tokens)
    expected, sound, bad = experts(0, x, ids, weights), [*map(library.put, (x, ids, weights))], ids.astype(dtype)
    bad[1, 3] = stray
    with pytest.raises(strata.StrataError, match=f"expert id {min(stray, 2**63 - 1)} is out of range: a layer has 16"):
        library.get(experts(0, sound[0], library.put(bad), sound[2]))
        experts(0, *sound)
    assert_same(library, experts(0, *sound), expected)


def test_one_of_many_stray_ids_is_reported(library, experts, rng):
    """There are enough for several threads to meet one, which `.ci/sanitize thread` must see."""
    x, ids, weights = routed(rng, 500)
    for _ in range(4):
        with pytest.raises(strata.StrataError, match=r"expert id 1[01]\d is out of range"):
            library.get(experts(0, *map(library.put, (x, ids + 100, weights))))
            experts(0, *map(library.put, (x, ids, weights)))


def test_a_stray_id_spoils_its_own_token_alone(library, experts, rng, monkeypatch):
    x, ids, weights = routed(rng, 3)
    expected = experts(0, x, ids, weights)
    ids[1, 0], weights[1, 0], expected[1] = 10**6, 0, np.nan
    experts(0, *map(library.put, routed(rng, 3)))
    monkeypatch.setattr(experts, "_stray", [0])  # as when the call returns before the device has looked
    assert_same(library, experts(0, *map(library.put, (x, ids, weights))), expected)


def test_bad_arguments_are_named(library, experts, rng):
    x, ids, weights = map(library.put, routed(rng, 2))
    experts(1, x, ids, weights)
    for arguments, cause in [
        ((True, x, ids, weights), "layer must be an integer"),
        ((2, x, ids, weights), "layer must be an integer"),
        ((1, x[:, 1:], ids, weights), r"x has shape \[2, 255\]"),
        ((1, x[0], ids, weights), r"x has shape \[256\]"),
        ((1, x, ids[:1], weights), "expert_ids has shape"),
        ((1, x, ids, weights[:, 1:]), "weights has shape"),
        ((1, x, weights, weights), "expert_ids must hold integers"),
    ]:
        with pytest.raises(strata.StrataError, match=cause):
            experts(*arguments)
    experts.close()
    with pytest.raises(strata.StrataError, match="has been closed"):
        experts(1, x, ids, weights)


def test_a_device_array_is_never_moved_unasked(library, backend_name, experts, rng):
    if backend_name == "cpu":
        pytest.skip("needs a device")
    x, ids, weights = routed(rng, 2)
    with pytest.raises(strata.StrataError, match=r"expert_ids must be a .*, like the first array"):
        experts(0, library.put(x), ids, library.put(weights))
    with pytest.raises(strata.StrataError, match="x must hold float32, float16 or bfloat16"):
        experts(0, *map(library.put, (x.astype(np.int32), ids, weights)))


def test_a_call_from_within_a_call_leaves_it_its_own_arrays(library, linear, rng, monkeypatch):
    """A signal's handler could make such a call."""
    x, pending, found = exact(rng, 1, 1056), [], library_of(library.kind)
    allocator = found.allocator

    def interrupted(*arguments):
        allocate = allocator(*arguments)
        return lambda: (pending and linear(pending.pop()), allocate())[1]

    monkeypatch.setattr(found, "allocator", interrupted)
    linear(library.put(x))
    pending.append(library.put(-x))
    assert_same(library, linear(library.put(x)), linear(x))
    assert not pending


def test_a_dropped_layer_is_freed_at_once(library, backend_name, rng):
    layer = strata.Linear(random_blocks(TYPES["Q8_0"], 8, 32, rng), "Q8_0", backend=backend_name)
    layer(library.put(exact(rng, 1, 32)))
    alive = weakref.ref(layer)
    del layer
    assert alive() is None


def test_tensors_on_the_host_suit_every_backend(experts, rng):
    torch, (x, ids, weights) = import_oracle("torch"), routed(rng, 2)
    for dtype in (torch.bfloat16, torch.float64):
        found = experts(0, torch.from_numpy(x).to(dtype), ids.tolist(), torch.from_numpy(weights).to(dtype))
        assert torch.equal(found, torch.from_numpy(experts(0, x, ids, weights)))


def test_a_pytorch_without_dlpacks_table_is_served_by_capsules(backend_name, linear, rng, monkeypatch):
    library, x = open_library("torch", backend_name), exact(rng, 4, 1060)
    monkeypatch.setattr(library.kind, "__dlpack_c_exchange_api__", None, raising=False)
    assert_same(library, linear(library.put(x, "bfloat16")[1::2, 4:]), linear(x[1::2, 4:]))


def test_tensors_that_dlpack_would_misdescribe_are_refused(backend_name, linear, rng):
    torch, x = import_oracle("torch"), open_library("torch", backend_name).put(exact(rng, 2, 1056))
    learnt = torch.nn.Parameter(x)
    for tensor, cause in [
        (learnt, "gradients cannot pass"),
        (torch.complex(x, x).conj().imag, "negated view"),
        (x.to_sparse(), "cannot be shared"),
        (x.to("meta"), "cannot be shared"),
    ]:
        with pytest.raises(strata.StrataError, match=cause):
            linear(tensor)
    with torch.no_grad():
        assert torch.equal(linear(learnt), linear(x))
    assert library_of(np.ndarray) is None


def test_a_call_refuses_to_be_captured_and_serves_afterwards(backend_name, linear, rng):
    if backend_name != "cuda":
        pytest.skip("needs CUDA's graphs")
    torch, library, x = import_oracle("torch"), open_library("torch", backend_name), exact(rng, 1, 1056)
    on_device = library.put(x)
    linear(on_device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(strata.StrataError, match="cannot be captured"):
        linear(on_device * 1)
    assert_same(library, linear(on_device), linear(x))


def test_a_call_takes_its_place_on_a_busy_stream(streams, experts, linear, rng):
    for layer, given in ((lambda *arrays: experts(0, *arrays), routed(rng, 2)), (linear, [exact(rng, 40, 1056)])):
        expected, late = layer(*given), [streams.put(array) for array in given]
        arrays = [streams.put(np.zeros_like(array)) for array in given]
        with streams.new_stream() as stream:
            for is_rehearsal in (True, True, False):  # loading a kernel for the first time waits for the device
                streams.keep_busy(0 if is_rehearsal else 0.2)
                for array, values in zip(arrays, late, strict=True):
                    array[...] = values
                doubled = layer(*arrays) * 2
                for array in arrays:
                    array[...] = 0
            assert streams.is_busy(stream)  # so the host has not waited
            assert_same(streams, doubled, 2 * expected)


def test_calls_that_queue_up_keep_their_own_arrays(streams, linear, rng):
    """They replay one graph, which is amended for each."""
    inputs = [exact(rng, 1, 2112) for _ in range(100)]
    views = [np.s_[:, :1056], np.s_[:, ::2]] * 50
    expected = [linear(x[view]) for x, view in zip(inputs, views, strict=True)]
    arrays = [streams.put(x)[view] for x, view in zip(inputs, views, strict=True)]
    with streams.new_stream() as stream:
        for seconds in (0, 0.2):
            results = None  # so that no new memory is needed, which might wait for the device
            streams.keep_busy(seconds)
            results = list(map(linear, arrays if seconds else reversed(arrays)))
        has_not_waited = streams.is_busy(stream)
        for found, wanted in zip(results, expected, strict=True):
            assert_same(streams, found, wanted)
    assert has_not_waited


def test_calls_on_two_streams_and_from_numpy_share_the_work_space_in_turn(streams, experts, rng):
    calls = [routed(rng, 2) for _ in range(3)]
    expected = [experts(0, *call) for call in calls]
    first, second = ([*map(streams.put, call)] for call in calls[:2])
    slow, quick = streams.new_stream(), streams.new_stream()
    for seconds in (0, 0, 0.2):
        with slow:
            streams.keep_busy(seconds)
            results = [experts(0, *first)]
        with quick:
            results.append(experts(0, *second))
    assert streams.is_busy(quick)
    np.testing.assert_array_equal(experts(0, *calls[2]), expected[2])
    assert not streams.is_busy(slow)
    for found, wanted in zip(results, expected, strict=False):
        assert_same(streams, found, wanted)
