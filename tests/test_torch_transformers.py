"""`from_pretrained` and `open_experts`, held to Transformers' own experts on the same dequantised weights."""

import json
import shutil
import tracemalloc
from functools import cache

import numpy as np
import pytest

import strata_core as strata
from support.transformers_models import EXPERTS, HIDDEN, KINDS, TOP_K, VOCAB, WIDTH, torch, transformers, write_pair

# isort: split
# The line above skips these tests where the extra is absent.
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from strata_core.torch import from_pretrained

IDS = torch.randint(0, VOCAB, (4, 12), generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return cache(lambda model_type: write_pair(tmp_path_factory.mktemp(model_type), model_type))


def errors(ours, theirs):
    """Returns each token's relative error."""
    return (torch.as_tensor(ours) - theirs).norm(dim=-1) / theirs.norm(dim=-1)


@torch.no_grad()
def logits_and_routes(model, ids=IDS):
    """Returns logits [sequences, tokens, vocabulary], and the chosen experts as [sequences, tokens, layers * k]."""
    routes = []
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(lambda _, call: routes.append(call[1].sort()[0])) for module in experts]
    logits = model(ids.to(model.device)).logits
    for hook in hooks:
        hook.remove()
    return logits.cpu(), torch.cat(routes, 1).view(*ids.shape, -1).cpu()


def check_in_low_precision(model, oracle, ids=IDS):
    """A token is bounded if it is routed alike, and so were all earlier ones in every layer but the last."""
    (ours, our_routes), (theirs, their_routes) = logits_and_routes(model, ids), logits_and_routes(oracle, ids)
    alike, found = our_routes == their_routes, errors(ours, theirs)
    bounded = alike.all(-1) & alike[..., :-TOP_K].all(-1).cummin(-1).values
    assert found.median() < 0.03
    assert bounded.float().mean() > 0.5
    assert found[bounded].max() < 0.06
    return ours


def logits_of(checkpoint, path, **options):
    model = from_pretrained(checkpoint, path, "cpu", **options)
    with model.strata_experts:
        return logits_and_routes(model)[0]


def edited(pair, folder, edit_tensors=dict, **config):
    """A copy of the checkpoint."""
    shutil.copytree(pair.checkpoint, folder)
    save_file(edit_tensors(load_file(pair.checkpoint / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


@pytest.mark.parametrize("model_type", KINDS)
def test_logits_and_greedy_tokens_are_transformers_own(backend_name, pairs, model_type):
    pair = pairs(model_type)
    model = from_pretrained(pair.checkpoint, pair.path, backend_name, "25%")
    with model.strata_experts as experts:
        (ours, our_routes), (theirs, their_routes) = logits_and_routes(model), logits_and_routes(pair.model)
        ids = model.generate(IDS[:1], max_new_tokens=12, do_sample=False)
        assert experts.stats.evictions
    assert type(model) is type(pair.model)

    # Rounding may tip a router's near-tie, and then that token has other experts.
    routed_alike = (our_routes == their_routes).all(-1)
    assert routed_alike.float().mean() > 0.9
    assert errors(ours, theirs)[routed_alike].max() < 0.03

    # Each token is Transformers' choice too, or within rounding of it.
    scores = pair.model(ids).logits[0, IDS.shape[1] - 1 : -1].detach()
    shortfalls = scores.max(-1).values - scores.gather(-1, ids[0, IDS.shape[1] :, None])[:, 0]
    assert shortfalls.max() < 0.05 * scores.std()


@pytest.mark.parametrize("tokens", [1, 8, 33])
@pytest.mark.parametrize("layer", [pytest.param(0, marks=pytest.mark.rare_type), 1], ids=["IQ2_XXS and Q2_K", "Q4_K"])
@torch.no_grad()
def test_open_experts_clamps_as_deepseek_v4_does(backend_name, pairs, layer, tokens):
    pair, seeded = pairs("deepseek_v4"), torch.Generator().manual_seed(tokens)
    module = pair.blocks()[layer].experts
    x, weights = 10 * torch.randn(tokens, HIDDEN, generator=seeded), torch.rand(tokens, 6, generator=seeded)
    ids = torch.rand(tokens, EXPERTS, generator=seeded).argsort()[:, :6]
    gate, up = torch.einsum("th,erh->ter", x, module.gate_up_proj).chunk(2, -1)
    assert min(reached.float().mean() for reached in (gate > 10, up > 10, up < -10)) > 0.1

    with strata.open_experts(pair.path, backend_name, 6) as experts:
        y = experts(layer, x.numpy(), ids.numpy(), weights.numpy())
    assert errors(y, module(x, ids, weights)).max() < 0.02


class LargestTensor(TorchDispatchMode):
    """Of all that PyTorch makes with memory behind them."""

    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        made = function(*arguments, **options or {})
        if isinstance(made, torch.Tensor) and not made.is_meta and made.is_floating_point():
            self.size = max(self.size, made.numel())
        return made


@pytest.mark.parametrize("model_type", ["granitemoe", "deepseek_v4"], ids=["stacked", "a tensor for each expert"])
def test_dense_experts_are_never_made_or_needed(pairs, model_type, tmp_path, monkeypatch):
    pair, smallest_stack = pairs(model_type), EXPERTS * HIDDEN * WIDTH
    expected = logits_of(pair.checkpoint, pair.path)  # which also leaves nothing to import or compile below
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a dispatch mode sees only its own thread

    with LargestTensor() as ours:
        tracemalloc.start()  # it sees NumPy's arrays
        logits_of(pair.checkpoint, pair.path)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    with LargestTensor() as theirs:
        transformers.AutoModelForCausalLM.from_pretrained(pair.checkpoint)
    assert ours.size < smallest_stack <= theirs.size
    assert peak_bytes < 4 * smallest_stack

    def without_experts(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if ".experts." not in name and "_linear." not in name}
        assert sum(tensors[name].numel() for name in tensors.keys() - kept) == 2 * 3 * smallest_stack
        return kept

    assert torch.equal(logits_of(edited(pair, tmp_path / "bare", without_experts), pair.path), expected)


def test_a_checkpoint_with_mxfp4_experts_is_taken(pairs, tmp_path):
    """gpt-oss is released in this form."""

    def packed(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, columns, rows = tensors.pop(name).shape
            tensors[name + "_blocks"] = torch.zeros(experts, rows, columns // 32, 16, dtype=torch.uint8)
            tensors[name + "_scales"] = torch.zeros(experts, rows, columns // 32, dtype=torch.uint8)
        return tensors

    pair = pairs("gpt_oss")
    checkpoint = edited(pair, tmp_path / "packed", packed, quantization_config={"quant_method": "mxfp4"})
    assert torch.equal(logits_of(checkpoint, pair.path), logits_of(pair.checkpoint, pair.path))


def test_a_checkpoint_in_fp8_is_unpacked(pairs, tmp_path):
    """DeepSeek-V4 is released so. With scales that are powers of two, both forms hold the same numbers."""

    def in_fp8(tensors, unpacked=False):
        matrices = ("wq_a", "wq_b", "wo_a", "wo_b", "w1", "w2", "w3")
        for name in [name for name in tensors if name.split(".")[-2] in matrices and "indexer" not in name]:
            rows, columns = tensors[name].shape
            scales = 2.0 ** -(6 + torch.arange(rows * columns // 128**2).view(rows // 128, -1) % 3)
            spread = torch.kron(scales, torch.ones(128, 128))
            codes = (tensors[name] / spread).to(torch.float8_e4m3fn)
            stem = name.removesuffix("weight")
            tensors |= {name: codes.float() * spread} if unpacked else {name: codes, stem + "scale": scales}
        return tensors

    pair, stored_as = pairs("deepseek_v4"), {"quant_method": "fp8", "weight_block_size": [128, 128]}
    packed = edited(pair, tmp_path / "packed", in_fp8, quantization_config=stored_as)
    plain = edited(pair, tmp_path / "plain", lambda tensors: in_fp8(tensors, unpacked=True))
    assert torch.equal(logits_of(packed, pair.path), logits_of(plain, pair.path))


def test_options_reach_transformers(pairs):
    pair = pairs("gpt_oss")
    model = from_pretrained(pair.checkpoint, pair.path, "cpu", dtype=torch.bfloat16)
    with model.strata_experts:
        assert check_in_low_precision(model, pair.model).dtype == torch.bfloat16


def test_options_reach_the_cache(pairs, tmp_path):
    pair, profile = pairs("granitemoe"), tmp_path / "routes.profile"
    expected = logits_of(pair.checkpoint, pair.path, expert_profile=profile)
    model = from_pretrained(pair.checkpoint, pair.path, "cpu", 8, ssd_streaming=True, prefill=16, warm_from=profile)
    with model.strata_experts as experts:
        assert torch.equal(logits_and_routes(model)[0], expected)
        assert experts.stats.hits and experts.stats.bytes_by_tier["disk"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_on_the_gpu_shares_its_tensors_with_the_cache(backend_name, pairs, dtype, monkeypatch):
    if backend_name not in ("cuda", "rocm") or not torch.cuda.is_available():
        pytest.skip("needs PyTorch on the backend's GPU")
    pair = pairs("granitemoe")
    options = {"device_map": "cuda", "dtype": dtype, "use_kernels": False}  # Transformers would download its kernels
    model = from_pretrained(pair.checkpoint, pair.path, backend_name, "50%", **options)
    monkeypatch.setattr("strata_core.engine.array_layer.ArrayLayer._call_on_host", None)
    with model.strata_experts, torch.no_grad():
        for ids in (IDS[:1, :4], IDS):
            check_in_low_precision(model, pair.model, ids)


def test_a_files_drafting_layer_is_passed_over(pairs, tmp_path):
    pair = pairs("granitemoe")
    path = pair.write_gguf(tmp_path / "drafts.gguf", layers=3, metadata={"{arch}.nextn_predict_layers": 1})
    assert torch.equal(logits_of(pair.checkpoint, path), logits_of(pair.checkpoint, pair.path))


def test_it_can_be_neither_trained_nor_saved_nor_used_once_closed(pairs, tmp_path):
    pair = pairs("granitemoe")
    model = from_pretrained(pair.checkpoint, pair.path, "cpu")
    with model.strata_experts, pytest.raises(strata.StrataError, match="inference only"):
        model(IDS, labels=IDS).loss.backward()
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path)
    with pytest.raises(strata.StrataError, match="has been closed"):
        model(IDS)


def without(layer):
    return {f"blk.{layer}.ffn_{part}_exps.weight": None for part in ("gate", "up", "down")}


BIAS = {"blk.1.ffn_down_exps.bias": np.ones((EXPERTS, HIDDEN), np.float32)}
CLAMPS = {"deepseek4.swiglu_clamp_exp": np.array([10, 7], np.float32)}


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("granitemoe", {"layers": 3}, "it has 3 layers of experts, and the model has 2"),
        ("qwen3_moe", {"layers": 3, "extra_tensors": without(1)}, "it has experts in layer 2, and the model has none"),
        ("granitemoe", {"experts": 4}, "its number of experts in a layer is 4, and the model's is 8"),
        ("granitemoe", {"hidden": 256}, "its hidden size is 256, and the model's is 512"),
        ("granitemoe", {"expert_width": 64}, "its expert width is 64, and the model's is 256"),
        ("granitemoe", {"extra_tensors": BIAS}, "only the file's experts have biases"),
        ("granitemoe", {"architecture": "grok"}, "its activation in layer 0 is GEGLU"),
        ("deepseek_v4", {"architecture": "deepseek2"}, "its activation in layer 0 is SWIGLU"),
        ("deepseek_v4", {"metadata": CLAMPS}, "its activation in layer 1 is CLAMPED_SWIGLU with a limit of 7"),
    ],
)
def test_a_file_of_another_model_is_refused(pairs, tmp_path, model_type, changes, reason):
    pair = pairs(model_type)
    path = pair.write_gguf(tmp_path / "other.gguf", **changes)
    with pytest.raises(strata.StrataError) as refusal:
        from_pretrained(pair.checkpoint, path, "cpu")
    assert str(refusal.value).startswith(f"'{path}' does not belong to '{pair.checkpoint}': {reason}")


def test_a_file_of_a_fine_tuned_relative_is_refused(pairs, tmp_path):
    pair = pairs("granitemoe")
    router = pair.blocks()[1].router.weight.detach().numpy()
    tuned = router + 0.01 * router.std() * np.random.default_rng(0).standard_normal(router.shape, np.float32)
    path = pair.write_gguf(tmp_path / "tuned.gguf", extra_tensors={"blk.1.ffn_gate_inp.weight": tuned})
    with pytest.raises(strata.StrataError, match="its router in layer 1 has other weights"):
        from_pretrained(pair.checkpoint, path, "cpu")


def test_a_checkpoint_that_cannot_serve_is_refused_in_one_line(pairs, tmp_path):
    def without_norm(tensors):
        return {name: tensor for name, tensor in tensors.items() if name != "model.norm.weight"}

    pair = pairs("granitemoe")
    for checkpoint, options, message in [
        (tmp_path, {}, "Transformers cannot load"),
        (None, {}, "a checkpoint is named by its folder"),
        (edited(pair, tmp_path / "cut", without_norm), {}, "has no tensor 'model.norm.weight'"),
        (edited(pair, tmp_path / "dense", model_type="granite"), {}, "GraniteForCausalLM has no experts"),
        (edited(pair, tmp_path / "awq", quantization_config={"quant_method": "awq"}), {}, "quantised as 'awq'"),
        (pair.checkpoint, {"gguf_file": "x"}, "option gguf_file cannot be used"),
        (pair.checkpoint, {"expert_cash": 4}, "expert_cash"),
        (pair.checkpoint, {"group": 2}, "group must be a process group"),
        (tmp_path, {"expert_cache": "lots"}, "the expert cache must be"),
        (tmp_path, {"warm_from": tmp_path / "absent"}, "absent"),
    ]:
        with pytest.raises(strata.StrataError, match=message) as refusal:
            from_pretrained(checkpoint, pair.path, "cpu", **options)
        assert "\n" not in str(refusal.value)
