import errno
import mmap
import os
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

from strata_core.util.errors import ModelFileError
from strata_core.weights.gguf_file import ModelFile
from support.gguf_files import Blocks, raw_file, raw_key, raw_string, raw_tensor, write_gguf
from support.tiny_models import reference_logits, write_experts, write_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def refusal(path):
    with pytest.raises(ModelFileError) as caught:
        ModelFile(path)
    assert str(caught.value).isprintable()
    return str(caught.value)


def test_everything_is_read_as_the_gguf_package_reads_it(path):
    kinds = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64", "bool"]
    metadata = {f"array.{kind}": np.array([-3, 0, 200]).astype(kind) for kind in kinds}
    metadata |= {f"one.{key}": array[0] for key, array in metadata.items()}
    metadata |= {"general.alignment": 256, "texts": ["", "é", "long" * 1000, "last"]}
    write_model(path, types={"ffn_down": "Q6_K", "attn_q": "BF16"}, metadata=metadata)
    theirs = gguf.GGUFReader(path)
    with ModelFile(path) as model:
        expected = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
        assert {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in model.metadata.items()} == expected
        assert list(model.tensors) == [tensor.name for tensor in theirs.tensors]
        for other in theirs.tensors:
            tensor = model.tensor(other.name, other.shape[::-1].tolist())
            assert (tensor.type.id, tensor.offset, tensor.nbytes) == (
                other.tensor_type,
                other.data_offset,
                other.n_bytes,
            )
            assert tensor.data.tobytes() == other.data.tobytes()
            assert tensor.address == tensor.data.ctypes.data
            assert not tensor.data.flags.writeable


def test_a_vocabulary_of_250_000_tokens_is_within_the_limits(path):
    tokens = [f"token {index}" for index in range(250_000)]
    array = struct.pack("<IQ", 8, len(tokens)) + b"".join(map(raw_string, tokens))
    path.write_bytes(raw_file([raw_key("tokens", 9, array), raw_key("merges", 9, array)]))
    assert ModelFile(path).metadata["merges"] == tokens


def test_a_view_outlives_close_and_the_last_one_unmaps(path):
    with ModelFile(write_experts(path)) as model:
        view = model.tensor("blk.1.ffn_up_exps.weight").data
        before = view.copy()
    model.close()
    np.testing.assert_array_equal(view, before)
    [line] = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
    assert line.split()[1] == "r--s"
    del view
    assert str(path) not in Path("/proc/self/maps").read_text()
    with pytest.raises(ModelFileError, match="closed"):
        model.tensor("blk.1.ffn_up_exps.weight")


def test_an_offset_above_4_gib(path):
    path.write_bytes(raw_file(tensors=[raw_tensor("far", (8,), offset=5 << 30)]))
    with path.open("r+b") as file:
        file.seek(5 << 30, os.SEEK_END)
        file.write(bytes(range(32)))
    assert ModelFile(path).tensor("far").data.tolist() == list(range(32))


def test_unsupported_types_are_named_and_the_rest_still_reads(path):
    tensors = {"new": Blocks(np.zeros(64, np.uint8), 77, (2, 100)), "ids": np.zeros(3, "i4"), "ok": np.ones(4, "f4")}
    model = ModelFile(write_gguf(path, "test", {}, tensors))
    described = [(tensor.type_name, tensor.shape, tensor.nbytes) for tensor in model.tensors.values()]
    assert described == [("type 77", (2, 100), 64), ("I32", (3,), 12), ("F32", (4,), 16)]
    for use, message in [
        (lambda: model.tensor("new"), "'new' as type 77"),
        (lambda: model.tensors["ids"].data, "'ids' as I32"),
        (lambda: model.tensor("absent"), "no tensor 'absent'"),
        (lambda: model.tensor("ok", (2, 2)), r"'ok' of shape \(4,\), not \(2, 2\)"),
    ]:
        with pytest.raises(ModelFileError, match=message):
            use()


def test_getters_check_type_and_range(path):
    metadata = {"test.n": 3, "zero": 0, "flag": True, "nan": float("nan"), "word": "\x1b[2J", "list": [1, 2]}
    model = ModelFile(write_gguf(path, "test", metadata, {}))
    assert (model.integer("{arch}.n"), model.number("{arch}.n"), model.integer("zero", minimum=0)) == (3, 3.0, 0)
    assert (model.integer("absent", None), model.text("absent", "x")) == (None, "x")
    for getter, keys in [
        (model.integer, ["zero", "flag", "nan", "word", "list", "absent"]),
        (model.number, ["flag", "nan", "word", "list", "absent"]),
        (model.text, ["zero", "list", "absent"]),
    ]:
        for key in keys:
            with pytest.raises(ModelFileError, match=f"'{key}'") as caught:
                getter(key)
            assert str(caught.value).isprintable()


def shard(path, number):
    return path.with_name(f"model-{number:05}-of-00003.gguf")


def test_any_shard_or_the_folder_finds_all(path, tmp_path_factory):
    whole = ModelFile(write_experts(tmp_path_factory.mktemp("whole") / "model.gguf"))
    write_experts(path, shards=3)
    path.with_name("mmproj-F16.gguf").touch()
    for name in (shard(path, 1), shard(path, 3), path.parent):
        model = ModelFile(name)
        assert (model.path, model.integer("{arch}.block_count")) == (shard(path, 1), 2)
        assert all(np.array_equal(model.tensor(name).data, tensor.data) for name, tensor in whole.tensors.items())


@pytest.mark.parametrize("missing", [1, 3])
def test_a_missing_shard_is_named(path, missing):
    write_experts(path, shards=3)
    shard(path, missing).unlink()
    assert f"{shard(path, missing).name}' is missing" in refusal(shard(path, 2))


def test_shards_that_do_not_belong_together(path):
    write_experts(path, shards=3)
    shard(path, 3).write_bytes(shard(path, 3).read_bytes().replace(b"blk.0.ffn_up", b"blk.1.ffn_up"))
    assert "second tensor named 'blk.1.ffn_up_exps.weight'" in refusal(path.parent)
    shard(path, 3).write_bytes(shard(path, 2).read_bytes())
    assert "holds shard 2 of 3, not 3 of 3" in refusal(path.parent)
    assert "must end in -00002-of-00003.gguf" in refusal(shard(path, 2).rename(path))
    assert "holds 2 models" in refusal(path.parent)
    write_experts(path, shards=3, metadata={"split.tensors.count": 7})
    assert "lists 7 tensors, but its shards hold 6" in refusal(shard(path, 1))


SOUND = raw_file(
    [raw_key("words", 9, struct.pack("<IQ", 8, 2) + raw_string("a") + raw_string("bc")), raw_key("n", 4, bytes(4))],
    [raw_tensor("first", (2, 4)), raw_tensor("second", (32,), 8, 32)],
    bytes(66),
)


def test_a_file_cut_at_any_byte(path):
    for length in range(1, len(SOUND)):
        path.write_bytes(SOUND[:length])
        message = refusal(path)
        assert "model.gguf' is cut short" in message
        assert length < len(SOUND) - 66 or f" {len(SOUND) - length} of its {len(SOUND)} bytes" in message


def test_a_change_to_any_byte_is_refused_or_stays_in_bounds(path):
    for position in range(len(SOUND) - 66):
        for value in (0, 1, 9, 0x1B, 0xFF):
            path.write_bytes(SOUND[:position] + bytes([value]) + SOUND[position + 1 :])
            try:
                with ModelFile(path) as model:
                    assert all(model.tensor(name).data.size == model.tensor(name).nbytes for name in model.tensors)
            except ModelFileError as error:
                assert str(error).isprintable()


DAMAGED = {
    "is empty": b"",
    "not a GGUF file": b"<!DOCTYPE html>",
    "Git LFS pointer": b"version https://git-lfs",
    "big-endian": raw_file(version=3 << 24),
    "version 1;": raw_file(version=1),
    "number of tensors": raw_file(tensor_count=2**63),
    "number of metadata keys": raw_file(key_count=2**40),
    "length of 'text'": raw_file([raw_key("text", 8, struct.pack("<Q", 2**62))]),
    "length of 'array'": raw_file([raw_key("array", 9, struct.pack("<IQ", 8, 2**31))]),
    "length of a string in 'words'": raw_file(
        [raw_key("words", 9, struct.pack("<IQQ", 8, 1, 2**62))], data=bytes(4096)
    ),
    "nested arrays": raw_file([raw_key("array", 9, struct.pack("<IQ", 9, 1))]),
    "unknown value type 13": raw_file([raw_key("key", 13, b"")]),
    "unknown value type 14": raw_file([raw_key("\0" * 1000, 14, b"")]),
    "occurs twice": raw_file([raw_key("key", 0, b"1")] * 2),
    "power of two": raw_file([raw_key("general.alignment", 4, bytes(4))]),
    "do not name a shard": raw_file([raw_key("split.no", 0, b"\5")]),
    "5 dimensions": raw_file(tensors=[raw_tensor("t", (1,) * 5)]),
    "impossible shape": raw_file(tensors=[raw_tensor("t", (2**32, 2**32))]),
    "Q4_K's block": raw_file(tensors=[raw_tensor("t", (2, 640), 12)]),
    "multiple of the alignment": raw_file(tensors=[raw_tensor("t", (1,), offset=4)], data=bytes(32)),
    "cut short": raw_file(tensors=[raw_tensor("t", (1,), offset=2**64 - 32)]),
    "overlap": raw_file(tensors=[raw_tensor("a", (16,)), raw_tensor("b", (1,), offset=32)], data=bytes(64)),
    "second tensor": raw_file(tensors=[raw_tensor("t", (1,)), raw_tensor("t", (1,), offset=32)], data=bytes(64)),
    "lacks the metadata key": b"GGUF" + struct.pack("<IQQ", 3, 0, 0),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_header_is_refused_with_no_large_allocation(path, cause):
    path.write_bytes(DAMAGED[cause])
    tracemalloc.start()
    try:
        message = refusal(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert cause in message.partition("model.gguf")[2]
    assert len(message) < len(str(path)) + 250
    assert peak < 1 << 20


def test_paths_that_are_no_model(path, monkeypatch):
    assert "does not exist" in refusal(path)
    assert "no GGUF model" in refusal(path.parent)
    assert "cannot be read" in refusal(path.with_name("x" * 300))
    assert "cannot be read" in refusal("a\0b")
    os.mkfifo(path)
    assert "not a regular file" in refusal(path)

    def forbid(*_, **__):
        raise OSError(errno.EACCES, "Permission denied")

    path.unlink()
    path.write_bytes(SOUND)
    monkeypatch.setattr(mmap, "mmap", forbid)
    assert "cannot be read: Permission denied" in refusal(path)


@pytest.mark.parametrize("architecture", ["qwen3moe", "granitemoe"])
def test_a_tiny_models_logits_depend_on_its_experts(path, architecture):
    logits = reference_logits(write_model(path, architecture), range(8))
    silent = {"blk.1.ffn_down_exps.weight": np.zeros((16, 256, 256), np.float16)}
    changed = reference_logits(write_model(path, architecture, extra_tensors=silent), range(8))
    assert (logits - changed).std() > 0.25 * logits.std()
