"""Stretched rotary positions, against Transformers."""

import numpy as np
import pytest

from strata_core.models.architectures import read_network
from strata_core.nn import RoPE
from strata_core.util.errors import StrataError
from strata_core.weights.gguf_file import ModelFile
from support.oracles import import_oracle
from support.tiny_models import write_model


def read_rope(folder, scaling, changes=None):
    metadata = {"freq_base": 1e6, "scaling.type": scaling, "scaling.factor": 4.0}
    metadata["scaling.original_context_length"] = np.uint32(32768)
    metadata |= changes or {}
    path = write_model(folder / "m.gguf", layers=1, metadata={f"{{arch}}.rope.{k}": v for k, v in metadata.items()})
    return RoPE(ModelFile(path), head_size=64)


@pytest.mark.parametrize("scaling", ["linear", "yarn"])
def test_frequencies_and_magnitude(tmp_path, scaling):
    rope = {"rope_type": scaling, "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 32768}
    config = import_oracle("transformers").Qwen3MoeConfig(
        head_dim=64, max_position_embeddings=131072, rope_parameters=rope
    )
    frequencies, magnitude = import_oracle("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS[scaling](config)
    ours = read_rope(tmp_path, scaling)
    np.testing.assert_allclose(ours.frequencies, frequencies.numpy(), rtol=1e-5)
    assert ours.magnitude == pytest.approx(magnitude)


def test_other_scalings_are_refused_by_name(tmp_path):
    with pytest.raises(StrataError, match="longrope"):
        read_rope(tmp_path, "longrope")
    with pytest.raises(StrataError, match="attn_factor of 2"):
        read_rope(tmp_path, "yarn", {"scaling.attn_factor": 2.0})


def test_yarn_without_its_original_length_takes_the_context_length_as_llama_cpp_does(tmp_path):
    without = read_rope(tmp_path, "yarn", {"scaling.original_context_length": None})
    np.testing.assert_array_equal(without.frequencies, read_rope(tmp_path, "yarn").frequencies)


def test_the_older_key_for_a_linear_factor(tmp_path):
    older = read_rope(tmp_path, None, {"scaling.factor": None, "scale_linear": 4.0})
    np.testing.assert_array_equal(older.frequencies, read_rope(tmp_path, "linear").frequencies)


@pytest.mark.parametrize("key", ["{arch}.rope.scaling.yarn_attn_factor", "prism.hadamard.version"])
def test_arithmetic_that_only_the_metadata_shows_is_refused(tmp_path, key):
    with pytest.raises(StrataError, match=r"(yarn_attn_factor|Hadamard).* not supported"):
        read_network(ModelFile(write_model(tmp_path / "m.gguf", layers=1, metadata={key: 1.0})))
