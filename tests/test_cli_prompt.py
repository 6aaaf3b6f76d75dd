"""The ways of giving `strata run` its prompt."""

import os

import pytest

from strata_core.cli.main import main
from support.tiny_models import write_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture
def run(path, capsys, monkeypatch):
    def run(*words, piped=b"", status=0):
        reader, writer = os.pipe()
        os.write(writer, piped)
        os.close(writer)
        with os.fdopen(reader) as stdin:
            monkeypatch.setattr("sys.stdin", stdin)
            assert main(["run", str(path), "--backend", "cpu", "--temperature", "0", "-n", "8", *words]) == status
        return capsys.readouterr()

    return run


def test_piped_text_follows_the_prompt_only_when_asked_for(run):
    joined = run("-p", "Sum up.", "-f", "-", piped=b"Some text")
    assert joined.out == run("-p", "Sum up.\n\nSome text").out and "-f -" not in joined.err
    alone, ignored = run("-p", "Sum up."), run("-p", "Sum up.", piped=b"Some text")
    assert alone.out == ignored.out != joined.out
    assert "-f -" in ignored.err and "-f -" not in alone.err


def test_a_system_prompt_goes_through_the_template(run):
    text = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert run("--system", "Be brief.", "-p", "Hi").out == run("--raw", "-p", text).out != run("-p", "Hi").out
    assert "cannot go with" in run("--system", "Be brief.", "--ids", "1", status=2).err
