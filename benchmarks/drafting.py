"""Greedy generation with and without look-up, on a task that edits code: steps, speed, and the text."""

import argparse
import inspect
import statistics
import textwrap
import time

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.convert import default_model
from strata_core.engine.engine import DRAFTS
from strata_core.engine.sampler import Sampling
from strata_core.text.chat import chat_ids

TASK = "Rename the variable `margin` to `indentation` in this code. Reply with the whole code.\n\n```python\n{}```"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="default: a small Granite")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--expert-cache", default="auto")
    parser.add_argument("--drafts", nargs="+", choices=DRAFTS, default=["off", "lookup"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()
    prompt, path = TASK.format(inspect.getsource(textwrap.dedent)), arguments.model or default_model()

    speeds: dict[str, list[float]] = {draft: [] for draft in arguments.drafts}
    answers, counts = set[tuple[int, ...]](), dict[str, str]()
    for draft in arguments.drafts * arguments.rounds:
        with engine_of(strata.load(path, arguments.backend, arguments.expert_cache, draft=draft)) as model:
            ids, stop_ids = chat_ids(model.metadata, model.tokenizer, prompt), model.tokenizer.stop_ids
            tokens = model.continuation(ids, arguments.tokens, Sampling(), stop_ids)
            first, start = next(tokens), time.perf_counter()
            rest = list(tokens)
            speeds[draft].append(len(rest) / (time.perf_counter() - start))
            answers.add((first, *rest))
            counts[draft] = (
                f"{len(rest) - model.scheduler.accepted} | {model.scheduler.accepted} of {model.scheduler.drafted}"
            )
    print("| `--draft` | Steps | Draft tokens accepted | Tokens a second |\n|---|--:|--:|--:|")
    for draft, rates in speeds.items():
        print(f"| {draft} | {counts[draft]} | {statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f}) |")
    print(f"\n{len(answers)} distinct answer(s) in {len(speeds) * arguments.rounds} runs")


if __name__ == "__main__":
    main()
