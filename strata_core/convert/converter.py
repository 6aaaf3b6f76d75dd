"""Streams a checkpoint into a GGUF file, a few rows at a time."""

import logging
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from strata_core.convert.architectures import Architecture, OutputTensor, architecture_of
from strata_core.convert.checkpoint import as_float32, read_tensors
from strata_core.convert.config import Config
from strata_core.convert.description import add_description
from strata_core.convert.hub import download
from strata_core.convert.vocabulary import add_vocabulary
from strata_core.util.errors import InputError, ModelFileError, StrataError, file_error
from strata_core.util.files import HOME_ADVICE, cache_directory
from strata_core.util.progress import progress
from strata_core.util.writing import Target, locked
from strata_core.weights.gguf_file import ModelFile
from strata_core.weights.hub import MODEL_ID
from strata_core.weights.types import TYPES, QuantType

if TYPE_CHECKING:
    import gguf

CONVERTER_VERSION = 1
DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
OUTPUT_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")

_ALIGNMENT = 32  # GGUF's default
_CHUNK_WEIGHTS = 1 << 18


def convert(source: str | Path, output: Path, type: str = "Q8_0") -> Path:
    """Converts a checkpoint's folder or a Hugging Face id to GGUF. Norms and routers stay F32 whatever `type` is."""
    if type.upper() not in OUTPUT_TYPES:
        raise InputError(f"cannot convert to {type!r}; choose from {', '.join(OUTPUT_TYPES)}")
    target = Target(output, lambda start: start.startswith(b"GGUF"), "it is not a GGUF file, so it is not replaced")
    folder = _folder_of(source)
    architecture = architecture_of(Config(folder))
    plan = architecture.plan(read_tensors(folder))
    with target.draft() as draft:
        _write(draft, Path(source).absolute().name, architecture, plan, TYPES[type.upper()])
    return output


def default_model() -> Path:
    """Returns the path of a small default model, which is downloaded and converted on first use."""
    path = cache_directory() / "models" / f"{Path(DEFAULT_MODEL).name}-Q8_0-v{CONVERTER_VERSION}.gguf"
    if _is_whole(path):
        return path
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(path.with_suffix(".lock")))
            if _is_whole(path):  # another process has made it meanwhile
                return path
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot write {str(path)!r}: {error.strerror}; {HOME_ADVICE}") from None
        logging.getLogger("strata").info(f"fetching {DEFAULT_MODEL} (2.7 GB) to make {str(path)!r}, once")
        return convert(DEFAULT_MODEL, path)


def _is_whole(path: Path) -> bool:
    try:
        ModelFile(path).close()
    except ModelFileError:
        return False
    return True


def _folder_of(source: str | Path) -> Path:
    if os.path.isdir(source):  # noqa: PTH112 - Path.is_dir raises on names that are too long or forbidden
        return Path(source)
    if isinstance(source, str) and MODEL_ID.fullmatch(source) and not os.path.lexists(source):
        return download(source)
    if str(source).endswith(".gguf"):
        raise InputError(f"{str(source)!r} is GGUF already: run it as it is, or change its type with llama-quantize")
    raise InputError(f"{str(source)!r} is neither a checkpoint's folder nor a Hugging Face id such as {DEFAULT_MODEL}")


def _type_for(tensor: OutputTensor, wanted: QuantType) -> QuantType:
    if tensor.keep_float32:
        return TYPES["F32"]
    return TYPES["F16"] if tensor.shape[-1] % wanted.block_weights else wanted


def _write(draft: Path, name: str, architecture: Architecture, plan: list[OutputTensor], wanted: QuantType) -> None:
    import gguf

    folder = architecture.config.path.parent
    writer = gguf.GGUFWriter(draft, architecture.name)
    total = 0
    for tensor in plan:
        type = _type_for(tensor, wanted)
        nbytes = math.prod(tensor.shape[:-1]) * type.row_bytes(tensor.shape[-1])
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), nbytes, gguf.GGMLQuantizationType(type.id))
        total += nbytes
    if total > (free := shutil.disk_usage(draft.parent).free):
        raise StrataError(f"the model needs {total:,} bytes, but {str(draft.parent)!r} has only {free:,} free")

    try:
        _add_metadata(writer, name, architecture, wanted)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    except (OSError, StrataError):
        raise
    except Exception as error:  # JSON or YAML of a shape that nobody expects
        raise file_error(folder, f"has a damaged tokenizer or model card: {error!r:.300}") from None
    finally:
        writer.close()

    with draft.open("ab") as file, progress("converting", total, "B") as bar:
        for tensor in plan:
            _pad(file)
            for chunk in _encode(tensor, _type_for(tensor, wanted), folder):
                bar.update(file.write(chunk))
        _pad(file)


def _add_metadata(writer: "gguf.GGUFWriter", name: str, architecture: Architecture, type: QuantType) -> None:
    import gguf

    folder = architecture.config.path.parent
    writer.add_type("model")
    add_description(writer, folder, name, architecture.experts)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if type.name == "F32" else f"MOSTLY_{type.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_uint32("strata.converter.version", CONVERTER_VERSION)
    for key, value in architecture.metadata().items():
        if isinstance(value, int):
            writer.add_uint32(f"{architecture.name}.{key}", value)
        else:
            writer.add_float32(f"{architecture.name}.{key}", value)
    add_vocabulary(writer, folder, architecture.vocab)


def _encode(tensor: OutputTensor, type: QuantType, folder: Path) -> Iterator[bytes]:
    import gguf

    # All but these two store a float16: the weight itself, or a scale or minimum no larger than it.
    largest = np.finfo(np.float32 if type.name in ("F32", "BF16") else np.float16).max
    step = max(1, _CHUNK_WEIGHTS // tensor.shape[-1])
    for part in tensor.parts:
        for start in range(0, len(part), step):
            weights = as_float32(part[start : start + step]).reshape(1, -1)  # blocks never straddle rows
            if not (peak := np.abs(weights).max()) <= largest:
                raise file_error(folder, f"has a weight of size {peak} in {tensor.name!r}, unfit for {type.name}")
            with np.errstate(over="ignore", invalid="ignore"):  # the inverse of a scale that is stored as zero
                blocks = gguf.quantize(weights, gguf.GGMLQuantizationType(type.id))
            yield blocks.tobytes()


def _pad(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % _ALIGNMENT))
