"""Misses of the default policy, as a share of a global LRU's, on recorded routing from an empty cache.

Each file is a profile, or an .npz with `experts` [tokens, layers, top_k] and `n_experts`.
"""

import argparse
from pathlib import Path

import numpy as np

from strata_core.experts.profiles.policy_replay import policy_misses
from strata_core.experts.profiles.ranking import saved_profile

SHARES = (8, 4, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--window", type=int, default=1, help="tokens to a step")
    arguments = parser.parse_args()
    print("| Routing | " + " | ".join(f"1/{share} resident" for share in SHARES) + " |\n|---|" + "--:|" * len(SHARES))
    for path in arguments.files:
        if profile := saved_profile(str(path)):
            ids, experts = profile.recent, profile.experts
        else:
            with np.load(path) as trace:
                ids, experts = trace["experts"].transpose(1, 0, 2), int(trace["n_experts"])
        ratios = []
        for share in SHARES:
            slots = len(ids) * experts // share
            ours, lru = (policy_misses(ids, experts, slots, arguments.window, lru) for lru in (False, True))
            ratios.append(f"{ours / lru:.3f}")
        print(f"| {path.stem} | " + " | ".join(ratios) + " |", flush=True)


if __name__ == "__main__":
    main()
