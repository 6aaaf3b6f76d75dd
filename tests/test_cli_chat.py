"""`strata run` on a terminal."""

import io
import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.cli.main import main
from strata_core.engine.sequence import Sequence
from strata_core.runtime.backend import Backend
from strata_core.text.terminal import printable
from support.tiny_models import ENDLESS, write_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf", metadata=ENDLESS)


class Terminal:
    """Stdin is a pty. Stdout and stderr are pipes, so that they can be told apart."""

    def __init__(self, stack, words):
        self._keyboard, line = pty.openpty()
        stack.callback(os.close, self._keyboard)
        words = [sys.executable, "-m", "strata_core", "run", "--backend", "cpu", "--temperature", "0", *map(str, words)]
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        try:
            self.process = subprocess.Popen(words, stdin=line, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        finally:
            signal.signal(signal.SIGINT, inherited)
            os.close(line)
        stack.enter_context(self.process)
        stack.callback(self.process.kill)
        self.until_prompt()

    def type(self, keys):
        os.write(self._keyboard, keys)

    def until_prompt(self):
        """Returns what came on stdout and on stderr."""
        out, err = self.process.stdout.fileno(), self.process.stderr.fileno()
        seen = {out: b"", err: b""}
        while ready := select.select([out, err], [], [], 0 if seen[err].endswith(b"\n> ") else 300)[0]:
            data = os.read(ready[0], 1 << 16)
            assert data, seen
            seen[ready[0]] += data
        return seen[out].decode(), seen[err].decode()

    def say(self, line):
        self.type(line + b"\n")
        return self.until_prompt()


@pytest.fixture
def chat(path):
    with ExitStack() as stack:
        yield lambda *words: Terminal(stack, (path, *words))


def test_each_answer_sees_the_whole_conversation_and_a_refused_turn_is_not_in_it(chat, path):
    terminal, text, held = chat("-n", 8, "--max-context", 200), "", 0
    with strata.load(path, "cpu") as model:
        for message in ("Hé", "And then?"):
            text += f"<|im_start|>user\n{message}<|im_over|>\n<|im_start|>assistant\n"
            engine_of(model).emptied()
            answer, ids = "".join(model.generate(text, 8)), model.tokenize(text)
            out, err = terminal.say(message.encode())
            assert out == printable(answer).removesuffix("\n") + "\n"
            reused = f", {held} reused" if held else ""
            assert re.fullmatch(rf"prompt: {len(ids) - held} at \S+ tok/s{reused}; generated: 8 .*\n> ", err)
            text, held = f"{text}{answer}<|im_over|>\n", len(ids)
            for line, cause in ((b"X" * 200, "overflow the context of 200"), (b"\xff", "not UTF-8")):
                out, err = terminal.say(line)
                assert not out and re.fullmatch(f"not sent.*{cause}.*\n> ", err)
    terminal.type(b"\x04")
    assert terminal.process.wait(60) == 0


def test_ctrl_c_stops_an_answer_and_then_leaves(chat):
    terminal = chat("--max-context", 100_000)
    for is_first in (True, False):
        terminal.type(b"Hi\n")
        assert os.read(terminal.process.stdout.fileno(), 1 << 16)
        terminal.process.send_signal(signal.SIGINT)
        err = terminal.until_prompt()[1]
        assert err.startswith("prompt: ") and ("reused" not in err) == is_first
    terminal.process.send_signal(signal.SIGINT)
    assert terminal.process.wait(60) == 130 and terminal.process.stderr.read() == b"\n"


def test_ctrl_c_before_the_first_token_withdraws_the_message(path, monkeypatch, capsys):
    def answers(typed):
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True, buffer=io.BytesIO(typed)))
        assert main(["run", str(path), "--backend", "cpu", "--temperature", "0", "-n", "8"]) == 0
        return capsys.readouterr().out

    def interrupted(context, ids, company):
        logits = read(context, ids, company)
        if ord("X") in ids:
            raise KeyboardInterrupt
        return logits

    read = Sequence.read_prompt
    monkeypatch.setattr(Sequence, "read_prompt", interrupted)
    assert answers(b"A\nX\n\nB\n") == answers(b"A\nB\n") != answers(b"A\n")


def test_an_answer_stops_at_the_end_of_the_context(chat):
    terminal = chat("--max-context", 40)
    assert "cuts a line" in terminal.say(b"X" * 4095)[1]
    out, err = terminal.say(b"Hi")
    assert out and "the context of 40 is full" in err
    assert "overflow the context of 40" in terminal.say(b"Hi")[1]


@pytest.mark.parametrize(("template", "cause"), [(None, "no chat template"), ("{% if", "template failed")])
def test_a_model_that_cannot_chat_is_refused_before_the_load(tmp_path, monkeypatch, capsys, template, cause):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr(Backend, "prepare", lambda *_: pytest.fail("the load began"))
    assert main(["run", str(write_model(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": template}))]) == 1
    assert re.fullmatch(f"strata: error: .*{cause}.*\n", capsys.readouterr().err)
