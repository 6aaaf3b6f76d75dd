"""Fetches from Hugging Face only what a conversion reads."""

import glob
from pathlib import Path

from strata_core.convert.architectures import architecture_of
from strata_core.convert.checkpoint import INDEX, weight_files
from strata_core.convert.config import Config
from strata_core.util.errors import ModelFileError

_SMALL_FILES = [
    "README.md",  # names the licence
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    INDEX,
]


def download(model_id: str) -> Path:
    """Downloads a checkpoint, config first, so that an unsupported model is refused before its weights are fetched."""
    folder = _snapshot(model_id, _SMALL_FILES, revision=None)
    architecture_of(Config(folder))
    return _snapshot(model_id, [glob.escape(name) for name in weight_files(folder)], revision=folder.name)


def _snapshot(model_id: str, files: list[str], revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model_id, allow_patterns=files, revision=revision))
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on Hugging Face, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = "is neither a folder nor a public model on Hugging Face"
    except errors.LocalEntryNotFoundError:
        problem = "is neither a folder nor in the download cache, and Hugging Face cannot be reached"
    except Exception as error:  # the HTTP and transfer libraries under it share no base class
        problem = f"could not be downloaded: {str(error) or type(error).__name__!r:.300}"
    raise ModelFileError(f"{model_id!r} {problem}")
