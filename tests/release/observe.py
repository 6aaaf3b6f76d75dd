"""Describes what a user sees of the package, through its public names, its command line and HTTP.

record.py stores these descriptions for a release, and the tests compare today's with them.
"""

import http.client
import inspect
import io
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np

import strata_core as strata

COMMAND = [sys.executable, "-m", "strata_core"]
API_KEY = "release-key"
# These objects are keyed by the run's data, such as the description of an allocation, so their keys are no promise.
DATA_KEYED = {"plan.device_bytes", "plan.pinned_bytes", "variables", "changes"}
# Clients branch on the values of these keys in the server's replies.
CONSTANTS = {"object", "owned_by", "role", "finish_reason", "type", "param", "code"}
JSON_TYPES = {dict: "object", list: "list", str: "string", bool: "boolean", int: "number", float: "number"}


def differences(released, current, where=""):
    """Yields a line for each thing that was removed or changed. Objects and lists may have gained members."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key in current:
                yield from differences(value, current[key], f"{where}/{key}")
            else:
                yield f"{where}/{key} is gone"
    elif isinstance(released, list) and isinstance(current, list):
        yield from (f"{where}: {item!r} is gone" for item in released if item not in current)
    elif released != current:
        yield f"{where} was {released!r}, and is {current!r}"


@contextmanager
def clean_environment(folder):
    """Hides the user's settings and tuned file, but keeps the compiled kernels."""
    kept = {name: value for name, value in os.environ.items() if not re.match("DS4_|STRATA_(?!HOME|TEST_)", name)}
    fixed = {"STRATA_BACKEND": "cpu", "XDG_CONFIG_HOME": str(folder), "COLUMNS": "200"}
    with mock.patch.dict(os.environ, kept | fixed | {"NO_COLOR": "1"}, clear=True):
        yield


def signature(function):
    """`required` is one string, so that a new parameter without a default counts as a change."""
    described, required = {}, []
    for index, found in enumerate(inspect.signature(function).parameters.values()):
        has_default, is_variadic = found.default is not found.empty, found.kind.name.startswith("VAR_")
        place = f" {index}" if found.kind.name.startswith("POSITIONAL") else ""
        described[found.name] = found.kind.name.lower() + place + (f" = {found.default!r}" if has_default else "")
        required += [] if has_default or is_variadic else [found.name]
    return {"parameters": described, "required": ", ".join(required)}


def members(opened):
    names = [name for name in dir(opened) if not name.startswith("_") or name == "__call__"]
    described = {name: signature(found) if callable(found := getattr(opened, name)) else "value" for name in names}
    return described | {name: "operator" for name in ("__enter__", "__exit__", "__sub__") if hasattr(opened, name)}


def python_names(path):
    ones = np.ones((8, 8), np.float32)
    with (
        strata.load(path, max_context=8) as model,
        strata.open_experts(path) as experts,
        strata.Linear.from_gguf(path, "output.weight") as linear,
        strata.GatedResidual(ones[0], ones, ones, streams=1) as residual,
    ):
        return {
            "__all__": strata.__all__,
            "StrataError": [base.__name__ for base in strata.StrataError.__mro__],
            **{name: signature(getattr(strata, name)) for name in strata.__all__ if not name.endswith(("Error", "__"))},
            "load()": members(model),
            "load().stats": members(model.stats),
            "load().stats.bytes_by_tier": list(model.stats.bytes_by_tier),
            "open_experts()": members(experts),
            "open_experts().stats": members(experts.stats),
            "Linear()": members(linear),
            "GatedResidual()": members(residual),
        }


def torch_names():
    """It needs the torch extra."""
    import strata_core.torch as ours
    from support.transformers_models import torch, write_pair

    described = {"__all__": ours.__all__, **{name: signature(getattr(ours, name)) for name in ours.__all__}}
    with tempfile.TemporaryDirectory() as folder:
        pair = write_pair(Path(folder), "granitemoe")
        with ours.from_pretrained(pair.checkpoint, pair.path).strata_experts as experts:
            described["from_pretrained().strata_experts"] = members(experts)
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        try:
            with ours.split_experts(pair.path) as experts:
                return described | {"split_experts()": members(experts)}
        finally:
            torch.distributed.destroy_process_group()


def run(line, **paths):
    """Returns what `strata LINE` prints. It runs in this process, which saves importing the package each time."""
    arguments = [word.format(**paths) for word in shlex.split(line)]
    with mock.patch.object(sys, "argv", ["strata", *arguments]), redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module("strata_core", run_name="__main__")
        except SystemExit as exit:
            assert not exit.code, f"`strata {line}` failed"
    return output.getvalue()


def defaults(architecture, variables):
    """The report of `strata defaults`, which must not warn. It needs a new process, where no warning was yet given."""
    command = [*COMMAND, "defaults", "--arch", architecture, "--json"]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stderr
    return json.loads(ended.stdout)


def flags(command):
    """Each flag in the help, with its choices or else the number of values that it takes."""
    described = {}
    for entry in re.findall(r"(?m)^  (-\S+(?: \S+)*)", run(f"{command} --help")):
        spellings = [spelling.split() for spelling in entry.split(", ")]
        values = spellings[-1][1:]
        takes = values[0].strip("{}").split(",") if values and values[0].startswith("{") else len(values)
        described |= {spelling[0]: takes for spelling in spellings}
    return described


def json_keys(value, constants=(), path=""):
    """Yields `path: type` for each key at any depth, or `path = value` for those in `constants`."""
    if isinstance(value, list):
        for item in value:
            yield from json_keys(item, constants, f"{path}[]")
    elif isinstance(value, dict) and path not in DATA_KEYED:
        for key, inner in value.items():
            name = f"{path}.{key}".removeprefix(".")
            yield (
                f"{name} = {inner}" if key in constants and inner else f"{name}: {JSON_TYPES.get(type(inner), 'null')}"
            )
            yield from json_keys(inner, constants, name)


def report_keys(line, folder, scratch):
    return sorted(set(json_keys(json.loads(run(line, folder=folder, scratch=scratch)))))


@contextmanager
def serving(path):
    """Yields a server's process and its port on the loopback address."""
    command = [*COMMAND, "serve", path, "--port", "0", "--max-context", "32768"]
    environment = os.environ | {"STRATA_API_KEY": API_KEY}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = (port for line in process.stderr for port in re.findall(r"http://127\.0\.0\.1:(\d+)", line))
            port = next(ports, None)
            assert port, "the server did not start"
            yield process, int(port)
        finally:
            process.kill()


def reply(server, route, body=None, headers=None, stops_server=False):
    """The status, media type and keys of a reply. `stops_server` signals the server once the reply has begun."""
    process, port = server
    usual = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(*route.split(), body and json.dumps(body), usual | (headers or {}))
        response = connection.getresponse()
        if stops_server:
            process.send_signal(signal.SIGTERM)
        media_type, text = response.headers.get_content_type(), response.read().decode()
    if media_type == "text/plain":  # the metrics' types, and their samples without the values
        keys = re.findall(r"(?m)^# TYPE .*|^\w\S*", text)
    else:
        events = re.findall(r"(?m)^data: (.*)", text) if media_type == "text/event-stream" else [text]
        keys = [
            key for data in events for key in ([data] if data == "[DONE]" else json_keys(json.loads(data), CONSTANTS))
        ]
    return {"status": response.status, "media_type": media_type, "keys": sorted(set(keys))}


def warmed_experts(model, ranking):
    """Which of the stored model's 2 x 4 experts a profile or a hotlist puts in a cache that holds half of them."""
    warmed = []
    for layer, expert in np.ndindex(2, 4):
        with strata.open_experts(model, expert_cache=4, warm_from=ranking) as opened:
            opened(layer, np.ones((1, 32), np.float32), [[expert]], [[1.0]])
            warmed += [f"{layer}.{expert}"] * opened.stats.hits
    return " ".join(warmed)
