"""Time a first prompt and the tokens after it on the disk tier, with given shares of the experts in VRAM and in RAM."""

import argparse

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.cli.stopwatch import Stopwatch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--expert-cache", default="10%")
    parser.add_argument("--host-cache", default="63%")
    parser.add_argument("--prompt", type=int, default=2048, help="tokens, which are one chunk")
    parser.add_argument("--steps", type=int, default=64)
    arguments = parser.parse_args()
    prompt, steps = arguments.prompt, arguments.steps
    caches = {"expert_cache": arguments.expert_cache, "host_cache": arguments.host_cache}
    with strata.load(arguments.model, max_context=2 * max(prompt, steps), prefill=prompt, **caches) as model:
        watch = Stopwatch(engine_of(model))
        prefill = prompt / watch.time_prompt(list(range(prompt)))
        decode = steps / watch.time_batches([[token] for token in range(prompt, prompt + steps)])
        print(f"prompt {prefill:.0f} tok/s, decode {decode:.1f} tok/s")
        print(model.stats)


if __name__ == "__main__":
    main()
