"""The sampling settings that a model's maker recommends, which its file has as `general.sampling.*`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from strata_core.engine.sampler import Sampling
from strata_core.util.errors import InputError, quoted

_PREFIX = "general.sampling."
_FIELDS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
_OTHER_SAMPLERS = "mirostat", "xtc_probability"  # which 0 turns off


def file_sampling(metadata: Mapping[str, Any], default: Sampling) -> Sampling:
    """Returns `default` with the file's settings. They are only advice, so one that cannot be used gets a warning."""
    sampling, log = default, logging.getLogger("strata")
    for key, field in _FIELDS.items():
        if (value := metadata.get(_PREFIX + key)) is not None:
            try:
                sampling = _with(sampling, field, value)
            except InputError as error:
                log.warning(f"the model file's {_PREFIX + key} is ignored: {error}")
    for key in _OTHER_SAMPLERS:
        if isinstance(value := metadata.get(_PREFIX + key), int | float) and value:
            log.warning(f"the model file's {_PREFIX + key} is ignored: that sampler is not supported")
    return sampling


def _with(sampling: Sampling, field: str, value: Any) -> Sampling:
    if field in ("top_k", "repeat_last_n") and (type(value) is not int or value < -1):
        raise InputError(f"{field} must be an integer of at least -1, not {quoted(value)}")
    if isinstance(value, float):
        value = float(f"{value:.7g}")  # the decimal that a float32 stood for
    changes: dict[str, Any] = {field: max(value, 0) if field == "top_k" else value}  # a top_k of -1 keeps all
    return replace(sampling, **changes)
