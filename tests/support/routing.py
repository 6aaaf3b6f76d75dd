"""Holds a whole model's logits to an oracle's at every position.

Rounding may tip a router's near-tie. That changes the token's logits, and through attention or a recurrent state those
of all later tokens, so leaving out some positions is either unsound or leaves few. The oracle is therefore run with the
experts that we chose. Then no position is excused, and our choices are checked against the oracle's router.
A router that first chooses groups of experts has near-ties there too, and that choice is treated in the same way.
"""

import struct
import zlib
from dataclasses import dataclass
from unittest import mock

import numpy as np

from support.make_oracles import IDS, MODELS, seeded_model
from support.reference_model import ReferenceModel

_PROFILE_HEADER = struct.Struct("<16s7I")
_SIGMOID = "deepseek-v3", "glm-flash", "glm4moe", "minimax-m2", "inkling2", "inkling2_loop"


def recorded_routing(profile):
    """The experts of each token as [layers, tokens, k], from the file that `expert_profile=` wrote."""
    data = profile.read_bytes()
    _, _, layers, _, _, tokens, choices, name_bytes = _PROFILE_HEADER.unpack_from(data)
    arrays = np.frombuffer(zlib.decompress(data[_PROFILE_HEADER.size + name_bytes :]), "<i2")
    return arrays[-layers * tokens * choices :].reshape(layers, tokens, choices).astype(np.int64)


def position_errors(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def _shortfall(scores, chosen):
    """For each token, how far the `chosen` fall below the top k, in standard deviations of a layer's `scores`."""
    ours = np.take_along_axis(scores, chosen, axis=-1)
    best = np.sort(scores)[..., -ours.shape[-1] :]
    return ((best - np.sort(ours)).max(axis=-1) / scores.std(axis=(1, 2))[:, None]).max(axis=0)


@dataclass
class Oracle:
    """An oracle's forward pass with our routing."""

    logits: np.ndarray  # [tokens, vocabulary]
    router_logits: np.ndarray  # [layers, tokens, experts]
    routing: np.ndarray  # [layers, tokens, k]
    group_errors: np.ndarray | float = 0.0  # [tokens], the shortfall of the groups that our experts are in

    def routing_errors(self):
        return np.maximum(_shortfall(self.router_logits, self.routing), self.group_errors)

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


def transformers_oracle(name, routing, ids=IDS):
    """One of MODELS, run with the experts in `routing`, and with the best groups that hold them."""
    import torch

    (family, options), usual = MODELS[name], torch.topk
    router_logits, group_logits, groups = [], [], []

    def as_logits(scores):
        """Routers rank logits, probabilities or biased sigmoids. Outside the best groups those are 0 or -inf."""
        logits = scores.clamp(min=-1) if name in _SIGMOID else scores if name == "gpt-oss" else scores.log()
        logits = logits.clamp(min=-10) if name == "deepseek-v2" else logits
        return (logits - logits.mean(-1, keepdim=True)).numpy()

    def choose(scores, k, dim, sorted=True):
        chosen = torch.tensor(routing[len(router_logits)])
        if k == chosen.shape[-1]:
            router_logits.append(as_logits(scores))
        elif k == scores.shape[-1]:  # every group is kept
            return usual(scores, k, dim)
        else:
            used = chosen // (options["n_routed_experts"] // options["n_group"])
            chosen = usual(scores.scatter(dim, used, torch.inf), k, dim).indices
            group_logits.append(as_logits(scores))
            groups.append(chosen.numpy())
        return torch.return_types.topk((scores.gather(dim, chosen), chosen))

    model = seeded_model(family, options)
    with mock.patch("torch.topk", choose):  # only the routers call it
        logits = model(torch.tensor(ids)[None]).logits[0].numpy()
    group_errors = _shortfall(np.array(group_logits), np.array(groups)) if groups else 0.0
    return Oracle(logits, np.array(router_logits), routing, group_errors)
