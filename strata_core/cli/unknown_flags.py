"""Finds a flag that a command does not have, and says what to use in place of one of llama.cpp's.

This runs before argparse, which would read -ngl as `-n gl` and -hf as `-h`, and take an unknown flag's value for MODEL.
"""

import re
from collections.abc import Container, Iterable
from itertools import takewhile

# docs/llama-cpp.md has these side by side. Each is offered only by a command that has the flag that it starts with.
_REPLACEMENTS = {
    "-c --ctx-size": "--max-context",
    "--predict --n-predict": "-n",
    "-b -ub --batch-size --ubatch-size": "--prefill",
    "-ctk -ctv --cache-type-k --cache-type-v": "--kv int8",
    "--moe-cache-mib": "--expert-cache with a unit, as in 4096MiB",
    "-dev -mg --main-gpu": "--backend and --device",
    "-sm -ts --split-mode --tensor-split": "--device 0,1",
    "--rpc": "--distributed",
    "--spec-type": "--draft lookup or --draft mtp",
    "-md --model-draft --spec-draft-model": "--draft-model, which takes an MTP head",
    "-sys --system-prompt": "--system",
    "-no-cnv --no-conversation": "--raw",
    "--temp": "--temperature",
    "-s": "--seed",
    "-a": "--alias",
    "-cram --cache-ram": "--conversation-cache with a unit, as in 8192MiB",
    "--cors-origins": "--cors-origin for each",
    "-rea --reasoning": """--chat-template-kwargs '{"enable_thinking": false}'""",
}
_ADVICE = {
    "-m --model": "give just the model's path",
    "-hf -hfr --hf-repo": "give just owner/repo:QUANT",
    "-t --threads": "set STRATA_THREADS",
    "--moe-cache-cpu-share": "set STRATA_CPU_SHARE",
    "-fitt --fit-target": "set STRATA_VRAM_HEADROOM_MIB",
    "--list-devices": "run `strata doctor`",
    "-ngl --gpu-layers --n-gpu-layers -cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor -fit --fit": (
        "leave it out, as every load plans its own memory"
    ),
    "-fa --flash-attn --jinja --metrics -cb --cont-batching -kvu --kv-unified": "leave it out, as it is on by default",
    "-cnv --conversation -st --single-turn": "leave it out, as `strata run` chats if it gets no prompt",
}
# llama.cpp's other flags that would pass for one of ours with its value attached.
_LOOKALIKES = ("-co", "-ctxcp", "-fitc", "-fitp", "-mli", "-mm", "-mu", "-ngld", "-nkvo", "-nocb", "-tb", "-to")


def _by_flag(table: dict[str, str]) -> dict[str, str]:
    return {flag: text for flags, text in table.items() for flag in flags.split()}


def unknown_flag(words: Iterable[str], known: Container[str]) -> str | None:
    """Returns the error for the first flag among `words` that is not `known`, if there is one."""
    replacements, advice = _by_flag(_REPLACEMENTS), _by_flag(_ADVICE)
    for word in takewhile("--".__ne__, words):
        flag = word.partition("=")[0]
        if flag in known or " " in word or not re.fullmatch(r"--?[A-Za-z][\w-]*", flag):
            continue
        if flag in replacements and re.split("[ ,]", replacements[flag])[0] in known:
            return f"this command has no {flag}: use {replacements[flag]}"
        if flag in advice:
            return f"this command has no {flag}: {advice[flag]}"
        has_value_attached = flag[:2] in known and flag[:2] != "-h"  # as in -n200
        if flag in replacements or flag in _LOOKALIKES or not has_value_attached:
            return f"this command has no {flag:.60}"
    return None
