"""Holds a whole model's logits to an oracle's at every position.

Rounding may tip a router's near-tie. That changes the token's logits, and through attention or a recurrent state those
of all later tokens, so leaving out some positions is either unsound or leaves few. The oracle is therefore run with the
experts that we chose. Then no position is excused, and our choices are checked against the oracle's router.
"""

import struct
import zlib
from dataclasses import dataclass

import numpy as np

from support.reference_model import ReferenceModel

_PROFILE_HEADER = struct.Struct("<16s7I")


def recorded_routing(profile):
    """The experts of each token as [layers, tokens, k], from the file that `expert_profile=` wrote."""
    data = profile.read_bytes()
    _, _, layers, _, _, tokens, choices, name_bytes = _PROFILE_HEADER.unpack_from(data)
    arrays = np.frombuffer(zlib.decompress(data[_PROFILE_HEADER.size + name_bytes :]), "<i2")
    return arrays[-layers * tokens * choices :].reshape(layers, tokens, choices).astype(np.int64)


def position_errors(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@dataclass
class Oracle:
    """An oracle's forward pass with our routing."""

    logits: np.ndarray  # [tokens, vocabulary]
    router_logits: np.ndarray  # [layers, tokens, experts]
    routing: np.ndarray  # [layers, tokens, k]

    def routing_errors(self):
        """For each token, how far our choices fall below the oracle's top k, in standard deviations of the logits."""
        ours = np.take_along_axis(self.router_logits, self.routing, axis=-1)
        best = np.sort(self.router_logits)[..., -ours.shape[-1] :]
        return ((best - np.sort(ours)).max(axis=-1) / self.router_logits.std(axis=(1, 2))[:, None]).max(axis=0)

    def check(self, logits, median, worst, first=0, agreeing=0.6):
        """`logits` are those of the positions from `first`. `worst` is one bound, or one for each of those."""
        errors, routing_errors = position_errors(logits, self.logits[first:]), self.routing_errors()
        assert np.median(errors) < median
        assert (errors < worst).all(), f"the logits are wrong at {first + np.flatnonzero(~(errors < worst))}"
        assert (routing_errors < 2 * np.min(worst)).all(), "an expert was chosen that rounding cannot explain"
        assert np.mean(routing_errors == 0) > agreeing, "the routing agrees at too few positions"


def reference_oracle(path, ids, routing):
    """The float64 reference model, run with the experts in `routing`."""
    model = ReferenceModel(path)
    return Oracle(model.logits(ids, routing), np.array(model.router_logits), routing)
