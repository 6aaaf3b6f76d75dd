import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import jinja2
import pytest

from strata_core.text.chat import ChatTemplate, has_chat_template
from strata_core.text.conversation import Conversation, Message
from strata_core.text.sandbox import Sandbox
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import InputError, ModelFileError
from support.tiny_models import vocabulary

HELLO = "héllo <b> {{ 1 }}"
TOKENIZER = Tokenizer(
    {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": vocabulary(259)[0],
        "tokenizer.ggml.merges": [],
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.eos_token_id": 258,
    }
)


def render(source):
    template = ChatTemplate({"tokenizer.chat_template": source}, TOKENIZER)
    return TOKENIZER.decode(template.prompt(Conversation([Message("user", HELLO)]), TOKENIZER.size).ids)


def process_of(sandbox):
    return sandbox._process._child.pid


def test_template_sees_what_transformers_gives_it():
    template = (
        "{{ bos_token }}\n  {% for message in messages * 2 %}\n{{ message | tojson }}{% break %}{% endfor %}\n"
        "{% generation %}{{ eos_token }}{% endgeneration %}{{ add_generation_prompt }} {{ tools is none }}"
    )
    assert render(template) == '<|endoftext|>\n{"role": "user", "content": "héllo <b> {{ 1 }}"}<|im_end|>True True'
    assert date.today() <= date.fromisoformat(render("{{ strftime_now('%Y-%m-%d') }}")) <= date.today()
    assert render("""{{ ('{"a": [7]}' | from_json).a[0] }}""") == "7"


def test_calls_pass_their_arguments_as_in_plain_jinja():
    template = (
        "{% macro f(obj, context=2) %}{{ obj }}{{ context }}{{ varargs }}{{ kwargs }}{% endmacro %}"
        "{% macro g() %}[{{ caller(7) }}]{% endmacro %}"
        "{% for n in range(2) %}{{ f(n) }}{{ f(n, 3, 4) }}{{ f(obj=n, context=5, x=6) }}{{ dict(obj=n, context=1) }}"
        "{% call(m) g() %}{{ m + n }}{% endcall %}{% endfor %}"
        "{% block b %}{% autoescape true %}{{ f('<') }}{% endautoescape %}{{ 'a b'.split() }}{% endblock %}"
    )
    assert render(template) == jinja2.Template(template).render()


def test_limits_grow_with_the_conversation():
    content = "é" * 3_000_000
    assert Sandbox().render("{{ messages[0] }}", {"messages": [content]}) == content


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "time"),
        ("{{ 9 ** (9 ** 9) }}", "time"),
        ("{{ 'a' * 10 ** 9 }}", "Memory"),
        ("{% for a in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "output"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "Recursion"),
        ("{{ messages.__class__.__name__ }}", "Security"),
        ("{{ messages.pop() }}", "Security"),
        ("{% macro f(list) %}{{ list.pop() }}{% endmacro %}{{ f(messages) }}", "Security"),
        ("{% macro f() %}{% endmacro %}{{ f._func() }}", "Security"),
        ("{% if %}", "Syntax"),
        ("{{ '\\ud800' }}", "Unicode"),
    ],
)
def test_runaway_or_broken_template(template, cause, monkeypatch):
    if cause == "time":
        monkeypatch.setattr("strata_core.text.sandbox.PROCESSOR_SECONDS", 1)
    with pytest.raises(ModelFileError, match=cause):
        render(template)


def test_refusal_is_the_callers_error_and_stays_text():
    with pytest.raises(InputError, match="roles must alternate") as caught:
        render("{{ raise_exception('roles must alternate\n\x1b[2J') }}")
    assert str(caught.value).isprintable()


def test_an_empty_prompt_is_put_down_to_the_template():
    with pytest.raises(InputError, match="template makes an empty prompt"):
        render("{{ nothing }}")


@pytest.mark.parametrize("template", [None, " ", 3, ["x"]])
def test_no_template(template):
    assert not has_chat_template({"tokenizer.chat_template": template})
    with pytest.raises(ModelFileError, match="no chat template"):
        render(template)


def test_one_process_serves_all_threads_and_ends_with_its_sandbox():
    sandbox = Sandbox()
    sandbox.render("", {"messages": []})
    process = process_of(sandbox)
    with ThreadPoolExecutor(4) as threads:
        answers = list(
            threads.map(sandbox.render, ["{{ messages[0] }}"] * 100, [{"messages": [number]} for number in range(100)])
        )
    assert answers == list(map(str, range(100))) and process_of(sandbox) == process
    del sandbox
    gc.collect()
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


def test_the_process_is_replaced_after_a_failure_a_kill_and_a_close():
    sandbox, source = Sandbox(), "{{ 6 // messages[0] }}"
    with pytest.raises(ModelFileError, match="ZeroDivision"):
        sandbox.render(source, {"messages": [0]})
    assert sandbox.render(source, {"messages": [2]}) == "3"
    os.kill(process_of(sandbox), signal.SIGKILL)
    os.waitid(os.P_PID, process_of(sandbox), os.WEXITED | os.WNOWAIT)
    assert sandbox.render(source, {"messages": [3]}) == "2"
    sandbox.close()
    assert sandbox.render(source, {"messages": [6]}) == "1"
