"""What programs may rely on, and the direction in which the package's own parts rely on each other."""

import ast
import inspect
from pathlib import Path

import numpy as np
import pytest

import strata_core as strata
from strata_core.cache.stats import CacheStats
from support.oracles import import_oracle
from support.tiny_models import write_model

ROOT = Path(__file__).parents[1]
CACHE_OPTIONS = (
    "device=None, prefill='auto', ssd_streaming=None, host_cache='auto', warm_from=None, expert_profile=None"
)
# Each may import only those before it.
PARTS = """errors sizes progress files writing text weights backend cache profiles layers models
    convert tuning serve torch cli"""


def parameters(function):
    bare = [found.replace(annotation=found.empty) for found in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def members(opened):
    """Every name without an underscore, and a call's parameters."""
    names = [name for name in dir(opened) if not name.startswith("_") or name == "__call__"]
    return {name: parameters(found) if callable(found := getattr(opened, name)) else None for name in names}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf", layers=1)


def test_the_packages_names():
    assert strata.__all__ == ["GatedResidual", "Linear", "StrataError", "load", "open_experts"]
    assert members(CacheStats()) == dict.fromkeys(["bytes_by_tier", "evictions", "hit_rate", "hits", "misses"])


def test_a_model(path):
    assert parameters(strata.load) == (
        f"path, backend='auto', expert_cache='auto', max_context=8192, *, {CACHE_OPTIONS}, draft='off', kv='f16'"
    )
    with strata.load(path, "cpu", max_context=8) as model:
        assert members(model) == {
            "close": "",
            "generate": "prompt, max_tokens=None, *, chat=False, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, "
            "repeat_penalty=1.0, seed=None",
            "logits": "ids",
            "stats": None,
            "tokenize": "text",
        }
        assert list(model.stats.bytes_by_tier) == ["cache", "mapping", "host_cache", "disk"]


def test_experts(path):
    assert parameters(strata.open_experts) == f"path, backend='auto', expert_cache='auto', *, {CACHE_OPTIONS}"
    with strata.open_experts(path, "cpu") as experts:
        assert members(experts) == {"__call__": "layer, x, expert_ids, weights", "close": "", "stats": None}


def test_dense_layers(path):
    where = "backend='auto', device=None"
    shared = {"close": "", "from_gguf": f"path, name, *, {where}"}
    assert parameters(strata.Linear) == f"weights, type=None, *, {where}"
    with strata.Linear.from_gguf(path, "output.weight", backend="cpu") as linear:
        assert members(linear) == shared | {"__call__": "x"}
    assert parameters(strata.GatedResidual) == (
        f"norm, down, up, inject=None, type=None, *, streams=4, epsilon=1e-06, {where}"
    )
    ones = np.ones((8, 8), np.float32)
    with strata.GatedResidual(ones[0], ones, ones, streams=1, backend="cpu") as residual:
        writing = "state, y, injection"
        assert members(residual) == shared | {"read": "state", "write": writing, "write_and_read": writing}


def test_the_calls_for_pytorch(path):
    import_oracle("transformers")
    import strata_core.torch as ours
    from strata_core.torch.experts import TensorExperts

    first = "path, backend='auto', expert_cache='auto', *"
    assert {name: parameters(getattr(ours, name)) for name in ours.__all__} == {
        "from_pretrained": f"checkpoint, {first}, {CACHE_OPTIONS}, group=None, **options",
        "split_experts": f"{first}, device=None, group=None, **options",
    }
    with TensorExperts(opened := strata.open_experts(path, "cpu")) as experts:
        assert members(experts) == members(opened)


def imported(file):
    """The modules of the core, without the package's name."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.removeprefix("strata_core.") for name in names if name.startswith("strata_core.")}


def test_imports_run_one_way():
    order = PARTS.split()
    for file in (ROOT / "strata_core").rglob("*.py"):
        own = file.relative_to(ROOT / "strata_core").parts[0].removesuffix(".py")
        if not own.startswith("__"):
            assert {name.split(".")[0] for name in imported(file)} <= set(order[: order.index(own) + 1]), file


def test_plugins_import_only_the_interface():
    assert set().union(*map(imported, (ROOT / "backends").rglob("*.py"))) == {"backend.interface"}
