"""Finds the GGUF file that a name stands for: a path, or `owner/repo[:QUANT]` on Hugging Face."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from strata_core.util.errors import InputError, ModelFileError
from strata_core.weights import file_names
from strata_core.weights.file_names import MTP_PREFIX, NO_TABLE_PREFIX, QUANT, SHARD_NAME, TABLE_PREFIX
from strata_core.weights.gguf_file import ModelFile

MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_HUB_NAME = re.compile(rf"({MODEL_ID.pattern})(?::([\w.-]+))?", re.ASCII)
_WEB_ADDRESS = re.compile(r"https?://|hf\.co/|huggingface\.co/")
_LISTING_SECONDS = 10

Models = dict[str, list[str]]  # a model's file name without its shard number -> its files in the repository, in order


def open_model(name: str | os.PathLike[str], with_mtp: bool = False) -> ModelFile:
    """Opens a model, which a string may name on Hugging Face. A path object is always local."""
    return ModelFile(resolve_model(name, with_mtp) if isinstance(name, str) else name)


def resolve_model(name: str, with_mtp: bool = False) -> Path:
    """Returns a model's path, after downloading it if need be. A missing path is left for its reader to refuse.

    An n-gram table in a file of its own is downloaded too, and `with_mtp`, so is an MTP head.
    """
    if not name:
        raise InputError("the model's name is empty")
    if _WEB_ADDRESS.match(name) and not os.path.lexists(name):
        raise InputError(f"{name!r} is a web address: download it, or name a model on Hugging Face as owner/repo:QUANT")
    match = _HUB_NAME.fullmatch(name)
    if not match or os.path.lexists(name) or (match[2] is None and name.lower().endswith(".gguf")):
        return Path(name)
    repository, quant = match[1], match[2]
    if quant is None and os.path.isdir(folder := name.partition("/")[0]):  # noqa: PTH112 - Path's may raise
        raise ModelFileError(
            f"{name!r} does not exist in the folder {folder!r}; if Hugging Face is meant, add a quant, as in :Q4_K_M"
        )
    try:
        commit, files = _listing(repository)
    except Exception as error:  # the HTTP libraries under it share no base class
        if path := _cached(repository, quant):
            logging.getLogger("strata").info(f"using {path.name} from the download cache")
            return path
        raise ModelFileError(f"{name!r} is not a local path, and {_problem(error)}") from None

    models = _models(files)
    if not (chosen := _choice(models, quant)):
        raise ModelFileError(f"{repository!r} on Hugging Face {_lack(models, quant, files)}")
    logging.getLogger("strata").info(f"using {chosen[0]} from {repository}")
    tableless = [file for file in files if PurePosixPath(file).name.startswith(NO_TABLE_PREFIX)]
    table = _companion(chosen[0], files, TABLE_PREFIX) if chosen[0] in tableless or not tableless else []
    head = _companion(chosen[0], files, MTP_PREFIX) if with_mtp else []
    return _download(repository, commit, chosen + table + head)


def _listing(repository: str) -> tuple[str | None, list[str]]:
    from huggingface_hub import HfApi

    info = HfApi().model_info(repository, timeout=_LISTING_SECONDS)
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _download(repository: str, commit: str | None, files: list[str]) -> Path:
    """Downloads the shards that are not cached, all from one commit, so that they match and share a folder."""
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(repository, file, revision=commit) for file in files]
    except Exception as error:
        raise ModelFileError(f"{repository!r} could not be downloaded: {_problem(error)}") from None
    return Path(paths[0])


def _cached(repository: str, quant: str | None) -> Path | None:
    """Finds the model in the download cache, and prefers the newest file.

    Each commit has a folder that holds only what was fetched at it, so all are searched.
    """
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    models: Models = {}
    for snapshot in sorted(snapshots.glob("*"), key=lambda folder: folder.lstat().st_mtime):
        found = _models(str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf") if path.exists())
        models |= {name: [str(snapshot / file) for file in files] for name, files in found.items()}
    chosen = _choice(models, quant)
    return Path(chosen[0]) if chosen else None


def _models(files: Iterable[str]) -> Models:
    return _grouped(filter(file_names.is_model, files))


def _grouped(files: Iterable[str]) -> Models:
    """Groups GGUF files with their other shards, and leaves out the groups that lack one."""
    groups: dict[tuple[str, int], list[str]] = {}
    for file in sorted(files):
        shard = SHARD_NAME.fullmatch(file)
        groups.setdefault((f"{shard[1]}.gguf", int(shard[3])) if shard else (file, 1), []).append(file)
    return {name: shards for (name, count), shards in groups.items() if len(shards) == count}


def _choice(models: Models, quant: str | None) -> list[str] | None:
    """Returns the files of the model that matches `quant`, or with none named, of the one that is preferred."""
    name = file_names.with_quant(models, quant) if quant else next(iter(file_names.by_preference(models)), None)
    return models[name] if name else None


def _companion(model: str, files: list[str], prefix: str) -> list[str]:
    """Returns the shards of the model's likeliest companion file of one kind, if the repository has any."""
    groups = _grouped(file for file in files if file.endswith(".gguf"))
    return next((groups[name] for name in file_names.companions(model, groups, prefix)), [])


def _lack(models: Models, quant: str | None, files: list[str]) -> str:
    if not models:
        return "has no whole GGUF model" + ("; make one with `strata convert`" if "config.json" in files else "")
    offered = sorted({(QUANT.findall(name) or [PurePosixPath(name).name])[-1] for name in models})
    return f"has no {quant} model; it has {', '.join(offered)!r:.600}"


def _problem(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the model is gated: accept its terms on Hugging Face, and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "Hugging Face has no such public model (a private one needs HF_TOKEN)"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the download cache while HF_HUB_OFFLINE is set"
    if isinstance(error, OSError) and error.filename:
        return f"{str(error.filename)!r}: {error.strerror}"
    return f"asking Hugging Face for it failed: {str(error) or type(error).__name__!r:.200}"
