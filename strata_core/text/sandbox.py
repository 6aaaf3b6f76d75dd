"""Runs chat templates, and tries grammars, where they can do no harm.

A template is a program from an untrusted file. Jinja's sandbox limits what it can reach but not what it can spend
(`9 ** 9 ** 9` is one call that nothing interrupts), so it runs in a process of its own, under the system's limits.
A client's schema is first compiled there too: a chain of references can overflow llguidance's stack.

Requests are pickled. Replies are not trusted, so each is a line of JSON with its kind and size, and then plain text.
"""

import contextlib
import fcntl
import json
import os
import pickle
import select
import subprocess
import sys
import threading
import weakref
from pathlib import Path

from strata_core.text.conversation import Json
from strata_core.util.errors import ModelFileError, ParameterError, StrataError

PROCESSOR_SECONDS = 4  # The slowest real templates need about a second.
MAX_EXTRA_SECONDS = 26  # for a long conversation, since some templates take time quadratic in its messages
GRAMMAR_SECONDS = 4  # Hundreds of strict tools need about a second.
WAIT_SECONDS = 120  # A backstop: the limit that counts is processor time, so that a busy machine fails no template.
_PIPE_BYTES = 1 << 19  # A long conversation then passes in one piece, and not in turns of 64 KiB.


class Sandbox:
    """A process that starts on first use, is replaced after a failure, and ends with this object."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: _Process | None = None

    def render(self, source: str, variables: Json) -> str:
        size = len(pickled := pickle.dumps(variables))
        seconds = PROCESSOR_SECONDS + min(len(variables["messages"]) ** 2 // 1_000_000, MAX_EXTRA_SECONDS)
        limits = {"seconds": seconds, "memory_bytes": (256 << 20) + 64 * size, "characters": (1 << 20) + 8 * size}
        reply = self._ask({"template": source, "variables": pickled} | limits)
        if "refusal" in reply:
            raise ParameterError(f"the chat template refuses these messages: {reply['refusal']!r}", "messages")
        if "failure" in reply:
            raise ModelFileError(f"the chat template failed: {reply['failure']!r}")
        return reply["prompt"]

    def survives(self, lark: str) -> bool:
        """Tells whether compiling a grammar stays within the limits, whether or not the grammar is valid."""
        return "failure" not in self._ask({"grammar": lark, "seconds": GRAMMAR_SECONDS, "memory_bytes": 1 << 30})

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._process.end()

    def _ask(self, request: Json) -> dict[str, str]:
        with self._lock:
            if not (self._process and self._process.is_running()):
                self._process = _Process()
            reply: dict[str, str] = {}
            try:
                reply = self._process.ask(request)
            finally:
                if not reply or "failure" in reply:  # After an interruption, the next request would read this reply.
                    self._process.end()
            return reply


class _Process:
    def __init__(self) -> None:
        # Run by path, so that it starts without NumPy, and with -P, so that this folder's modules shadow nothing.
        command = [sys.executable, "-P", "-W", "ignore", str(Path(__file__).with_name("sandbox_process.py"))]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
        pipe = subprocess.PIPE
        try:  # In its own session, a Ctrl-C that stops an answer does not reach it.
            self._child = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
            )
        except OSError as error:
            raise StrataError(f"cannot start a process for the chat template: {error}") from None
        self.end = weakref.finalize(self, _end, self._child)
        with contextlib.suppress(OSError):  # The system may limit the size.
            for stream in filter(None, (self._child.stdin, self._child.stdout)):
                fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def is_running(self) -> bool:
        return self._child.poll() is None

    def ask(self, request: Json) -> dict[str, str]:
        child = self._child
        assert child.stdin and child.stdout and child.stderr
        with contextlib.suppress(BrokenPipeError):  # Its exit status says why.
            child.stdin.write(pickle.dumps(request))
            child.stdin.flush()
        output = select.poll()
        output.register(child.stdout, select.POLLIN)
        if not output.poll(1000 * WAIT_SECONDS):
            return {"failure": f"it did not finish in {WAIT_SECONDS} s"}
        while line := child.stdout.readline():
            if line.startswith(b'{"') and line.endswith(b"\n"):  # A sitecustomize may print lines of its own.
                kind, size = json.loads(line).popitem()
                if len(text := child.stdout.read(size)) == size:
                    return {kind: text.decode(errors="replace")}
        if child.wait() < 0:
            return {"failure": f"it passed its limit of time ({request['seconds']} s) or memory"}
        cause = child.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise StrataError(f"the process for the chat template failed: {cause!r:.200}")


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    child.wait()
    for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
        with contextlib.suppress(BrokenPipeError):
            pipe.close()
