"""The expert cache in PyTorch: inside a Transformers model, and over several ranks. Only the names here are public."""

from importlib.util import find_spec

from strata_core.util.errors import StrataError


class _MissingExtraError(StrataError, ImportError):
    """A package of the `torch` extra is missing. Handlers of ImportError and of StrataError both catch this."""


for _package in ("torch", "transformers"):
    if find_spec(_package) is None:
        raise _MissingExtraError(f'strata_core.torch needs the package {_package}: pip install "strata-core[torch]"')

from strata_core.torch.distributed import split_experts  # noqa: E402
from strata_core.torch.pretrained import from_pretrained  # noqa: E402

__all__ = ["from_pretrained", "split_experts"]
