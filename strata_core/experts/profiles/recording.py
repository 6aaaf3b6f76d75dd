"""Collects a run's routing, and writes it as a profile, a ds4 hotlist or both.

Memory does not grow with the run. Each expert has a count and a sum of weights, which cover all of it. The choices
themselves are kept for only the last KEPT_TOKENS tokens, at two bytes each, and for fewer if they would pass MAX_IDS.
"""

import logging
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from strata_core.experts.profiles.hotlist import encode_hotlist, has_hotlist_title
from strata_core.experts.profiles.profile import MAGIC, MAX_IDS, Profile, encode_profile, fits_format
from strata_core.util.errors import InputError, StrataError
from strata_core.util.writing import Target
from strata_core.weights.experts import ExpertSet

KEPT_TOKENS = 8192
HOTLIST_VARIABLES = ("STRATA_EXPERT_HOTLIST", "DS4_EXPERT_HOTLIST")  # the first that is set wins
_BATCH = 256  # tokens that are counted at once, since a call of NumPy costs more than a token's few ids do
_ADVICE = "To fill the cache from a file, use --warm-from (warm_from= in Python)"


def _padded(ids: NDArray[np.int16], tokens: int, choices: int) -> NDArray[np.int16]:
    """Returns the last `tokens` rows, padded with -1 before them and to their right."""
    last, padded = ids[max(len(ids) - tokens, 0) :], np.full((tokens, choices), -1, np.int16)
    padded[tokens - len(last) :, : last.shape[1]] = last
    return padded


class _Layer:
    def __init__(self, experts: int, expert_bytes: int, most_ids: int) -> None:
        self.expert_bytes, self.tokens, self.prompt_tokens = expert_bytes, 0, 0
        self.hits, self.weights = np.zeros(experts, np.int64), np.zeros(experts, np.float64)
        self.recent = np.zeros((0, 1), np.int16)
        self._most_ids, self._choices, self._counted = most_ids, 1, 0
        self._waiting: list[tuple[bytes, bytes]] = []  # ids and weights, all with the same number of choices

    def add(self, ids: NDArray[np.int32], weights: NDArray[np.float32], is_prefill: bool) -> None:
        tokens, choices = ids.shape
        if choices != self._choices:
            self.count()
            self._choices = choices
        self._waiting.append((np.asarray(ids, np.int32).tobytes(), np.asarray(weights, np.float32).tobytes()))
        self.tokens += tokens
        self.prompt_tokens += tokens if is_prefill else 0
        if self.tokens - self._counted >= _BATCH:
            self.count()

    def count(self) -> None:
        waiting, self._waiting, self._counted = self._waiting, [], self.tokens
        if not waiting:
            return
        id_bytes, weight_bytes = (b"".join(parts) for parts in zip(*waiting, strict=True))
        ids, weights = np.frombuffer(id_bytes, np.int32), np.frombuffer(weight_bytes, np.float32)
        chosen = ids >= 0
        self.hits += np.bincount(ids[chosen], minlength=len(self.hits))
        self.weights += np.bincount(ids[chosen], np.where(np.isfinite(weights), weights, 0)[chosen], len(self.hits))

        new, choices = ids.astype(np.int16).reshape(-1, self._choices), max(self._choices, self.recent.shape[1])
        kept = min(len(self.recent) + len(new), KEPT_TOKENS, self._most_ids // choices)
        fresh = min(len(new), kept)
        self.recent = np.vstack([_padded(self.recent, kept - fresh, choices), _padded(new, fresh, choices)])


class _Routing:
    """A recording's data, for its finalizer. It holds nothing of the model, whose file could then not be unmapped."""

    def __init__(self, experts: ExpertSet, model_name: str) -> None:
        self.lock, self.process = threading.Lock(), os.getpid()
        self._name, self._top_k, self._most_ids = model_name, experts.top_k, MAX_IDS // len(experts.layers)
        self.layers = {
            n: _Layer(experts.count, experts.layers[n].nbytes, self._most_ids) for n in sorted(experts.layers)
        }

    def profile(self) -> Profile:
        with self.lock:
            layers = list(self.layers.values())
            for layer in layers:
                layer.count()
            # Each layer's last row is taken for the same token, whichever way the tokens were grouped into steps.
            choices = max(layer.recent.shape[1] for layer in layers)
            kept = min(max(min(len(layer.recent), layer.tokens) for layer in layers), self._most_ids // choices)
            totals = "expert_bytes", "tokens", "prompt_tokens", "hits", "weights"
            return Profile(
                self._name,
                self._top_k,
                layers=np.array(list(self.layers), np.int64),
                recent=np.stack([_padded(layer.recent, kept, choices) for layer in layers]),
                **{total: np.array([getattr(layer, total) for layer in layers]) for total in totals},
            )


_Outputs = list[tuple[Target, Callable[[Profile], bytes]]]


def _write(routing: _Routing, outputs: _Outputs) -> None:
    """Writes the output files. A run that routed nothing, as after a failed load, leaves earlier files alone."""
    if routing.process != os.getpid() or not outputs or not (profile := routing.profile()).hits.any():
        return
    failures = []
    for target, encode in outputs:
        try:
            target.write(encode(profile))
        except StrataError as error:
            failures.append(error)
    if failures:
        raise type(failures[0])("; ".join(map(str, failures)))


def _write_unasked(routing: _Routing, outputs: _Outputs) -> None:
    try:
        _write(routing, outputs)
    except StrataError as error:  # nobody is there to catch it
        logging.getLogger("strata").warning(str(error))


class Recording:
    """A run's routing. Its files are written at `close`, or else when it is collected or the interpreter exits."""

    def __init__(
        self,
        experts: ExpertSet,
        model_name: str,
        profile: str | os.PathLike[str] | None = None,
        hotlist: str | os.PathLike[str] | None = None,
    ) -> None:
        if not fits_format(len(experts.layers), experts.count):
            raise InputError(f"{len(experts.layers):,} layers of {experts.count:,} experts are too many for a profile")
        self._outputs: _Outputs = []
        if profile is not None:
            refusal = f"it is not a profile of Strata Core's, and --expert-profile would overwrite it. {_ADVICE}"
            self._outputs.append((Target(profile, lambda start: start.startswith(MAGIC), refusal), encode_profile))
        if hotlist is not None:
            refusal = f"it is not a hotlist, and {' or '.join(HOTLIST_VARIABLES)} would overwrite it. {_ADVICE}"
            self._outputs.append((Target(hotlist, has_hotlist_title, refusal), encode_hotlist))
        if len({target.path for target, _ in self._outputs}) < len(self._outputs):
            raise InputError(f"the profile and the hotlist would both be written to {str(self._outputs[0][0].path)!r}")
        self._routing = _Routing(experts, model_name)
        if experts.order:
            logging.getLogger("strata").warning(
                "this model runs some layers several times a token: a profile counts every use, "
                "but replays each layer once a token, so its hit rates are only a rough guide"
            )
        self._unclosed = weakref.finalize(self, _write_unasked, self._routing, self._outputs)

    def add(self, layer: int, ids: NDArray[np.int32], weights: NDArray[np.float32], is_prefill: bool) -> None:
        """Records one layer's routing in a step. It copies both [tokens, k] arrays. An id of -1 is padding."""
        if ids.size and layer in self._routing.layers:  # the MTP layer is no part of a profile
            with self._routing.lock:
                self._routing.layers[layer].add(ids, weights, is_prefill)

    def profile(self) -> Profile:
        """Returns the profile of all that has been added so far."""
        return self._routing.profile()

    def close(self) -> None:
        """Writes the files on the first call, and raises if one cannot be written."""
        if self._unclosed.detach():
            _write(self._routing, self._outputs)


def requested_recording(
    experts: ExpertSet, model_name: str, profile: str | os.PathLike[str] | None
) -> Recording | None:
    """Returns a recording if `profile` or one of HOTLIST_VARIABLES names a file, or else None."""
    hotlist = next(filter(str.strip, (os.environ.get(variable, "") for variable in HOTLIST_VARIABLES)), None)
    return None if profile is None and hotlist is None else Recording(experts, model_name, profile, hotlist)
