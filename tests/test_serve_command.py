"""`strata serve` as a process: how it starts, refuses to start, and ends."""

import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import openai
import pytest

import strata_core as strata
from strata_core.cli import main as cli
from strata_core.runtime.backend import Backend
from support.tiny_models import ENDLESS, write_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, on plain completions

# The command, with a line on stdout when the model is closed.
WATCHED = """
import sys
from strata_core.cli import main
from strata_core.engine.engine import Engine
close = Engine.close
Engine.close = lambda model: (close(model), print("closed"))
sys.exit(main.main())
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("model") / "tiny.gguf", metadata=ENDLESS, shards=2))


@pytest.fixture
def refusal(path, monkeypatch, capsys):
    def run(*words):
        assert cli.main(["serve", path, "--port", "0", *words]) in (1, 2)
        (line,) = capsys.readouterr().err.splitlines()
        return line

    monkeypatch.setattr(Backend, "prepare", lambda *_: pytest.fail("the load began"))
    return run


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--parallel 9", "from 1 to 8, or auto"),
        ("-np 0", "from 1 to 8, or auto"),
        ("--conversation-cache 50%", "a size such as 8GiB"),
        ("--conversation-cache 8192", "a size such as 8GiB"),
    ],
)
def test_a_bad_size_of_batch_or_conversation_cache_is_refused(refusal, words, cause):
    assert cause in refusal(*words.split())


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_ends_every_request_and_closes_the_model(path, monkeypatch, ending, status):
    monkeypatch.setenv("STRATA_API_KEY", "secret")
    words = [sys.executable, "-c", WATCHED, "serve", path, "--backend", "cpu", "--port", "0", "--max-context", "200000"]
    with ExitStack() as stack:
        process = stack.enter_context(
            subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(process.kill)
        line = next(line for line in process.stderr if line.startswith("serving"))
        url, port = re.fullmatch(r"serving tiny at (http://127\.0\.0\.1:(\d+)/v1)\n", line).groups()
        client = stack.enter_context(openai.OpenAI(base_url=url, api_key="secret", max_retries=0))
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()

        stalled = stack.enter_context(socket.create_connection(("127.0.0.1", int(port))))
        stalled.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer secret\r\n"
            b"Content-Type: application/json\r\nContent-Length: 9\r\n\r\n{"
        )
        streams = [client.completions.create(model="", prompt="a", max_tokens=200_000, stream=True) for _ in range(2)]
        next(streams[0])
        process.send_signal(ending)
        for stream in streams:
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        assert (process.wait(60), process.stdout.read()) == (status, "closed\n")
        assert [line.split()[0] for line in process.stderr] == ["/v1/completions"] * 3  # a line for each request


def test_flags_give_the_name_the_template_and_the_defaults(path, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_bytes("\ufeff{{ greeting }}\r\n{{ messages[0].content }}".encode())  # as Notepad saves it
    flags = ["--alias", "mine", "--chat-template-file", template, "--chat-template-kwargs", '{"greeting": "Ahoy"}']
    flags += ["--temperature", "0", "--cors-origin", "HTTP://Example.com:80/", "--backend", "cpu", "--port", "0"]
    with ExitStack() as stack:
        command = [sys.executable, "-m", "strata_core", "serve", path, *flags]
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        url = next(line for line in process.stderr if line.startswith("serving")).split()[-1]
        headers = {"Origin": "http://example.com"}
        client = stack.enter_context(openai.OpenAI(base_url=url, api_key="none", default_headers=headers))
        reply = client.chat.completions.create(model="", messages=[{"role": "user", "content": "Hi"}], max_tokens=9)
        with strata.load(path, "cpu") as model:
            expected = "".join(model.generate("Ahoy\nHi", 9))
        assert (reply.model, reply.choices[0].message.content) == ("mine", expected)


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--cors-origin", "localhost:3000", "must be like http://"),
        ("--cors-origin", "http://localhost/chat", "must be like http://"),
        ("--chat-template-kwargs", "[]", "must be a JSON object"),
        ("--chat-template-file", "absent.jinja", "cannot read"),
        ("--reasoning-budget", "-2", "must be an integer"),
        ("--top-p", "2", "top_p must be"),
    ],
)
def test_a_bad_flag_is_refused_before_the_load(refusal, flag, value, cause):
    assert cause in refusal(flag, value)


def test_a_broken_template_of_ones_own_is_refused_before_the_load(refusal, tmp_path):
    (template := tmp_path / "own.jinja").write_text("{% if %}")
    assert re.search("cannot use .*own.jinja.*Syntax", refusal("--chat-template-file", str(template)))


def test_a_port_in_use_is_refused_before_the_load(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal("--port", str(port))


def test_an_empty_key_does_not_leave_the_server_open(refusal, monkeypatch):
    assert "--api-key must be" in refusal("--api-key", "")
    monkeypatch.setenv("STRATA_API_KEY", "")
    assert "STRATA_API_KEY must be" in refusal()


def test_without_the_extra_it_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "starlette", None)
    assert "needs starlette: pip install 'strata-core[serve]'" in refusal()


def test_the_help_imports_no_server():
    words = [sys.executable, "-X", "importtime", "-c", WATCHED, "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "serve" in done.stdout and "strata_core.cli.loading" in done.stderr
    assert not re.search("starlette|uvicorn", done.stderr)
