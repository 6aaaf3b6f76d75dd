from datetime import date

import pytest

from strata_core.text.chat import has_chat_template, render_chat
from strata_core.util.errors import InputError, ModelFileError
from support.oracles import import_oracle

HELLO = [{"role": "user", "content": "héllo <b> {{ 1 }}"}]


def render(template, messages=HELLO):
    return render_chat({"tokenizer.chat_template": template}, messages, "<s>", "</s>")


def test_granite_matches_transformers():
    transformers = import_oracle("transformers")
    reference = transformers.AutoTokenizer.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    turns = [{"role": "system", "content": "Be brief.\n"}, *HELLO, {"role": "assistant", "content": " 🦙"}, *HELLO]
    for messages in (HELLO, turns):
        expected = reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert render(reference.chat_template, messages) == expected


def test_template_sees_what_transformers_gives_it():
    template = (
        "{{ bos_token }}\n  {% for message in messages * 2 %}\n{{ message | tojson }}{% break %}{% endfor %}\n"
        "{% generation %}{{ eos_token }}{% endgeneration %}{{ add_generation_prompt }} {{ tools is none }}"
    )
    assert render(template) == '<s>\n{"role": "user", "content": "héllo <b> {{ 1 }}"}</s>True True'
    assert date.today() <= date.fromisoformat(render("{{ strftime_now('%Y-%m-%d') }}")) <= date.today()


def test_limits_grow_with_the_conversation():
    content = "é" * 3_000_000
    assert render("{{ messages[0].content }}", [{"role": "user", "content": content}]) == content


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
        ("{% if %}", "Syntax"),
    ],
)
def test_runaway_or_broken_template(template, cause, monkeypatch):
    if cause == "time":
        monkeypatch.setattr("strata_core.text.chat.PROCESSOR_SECONDS", 1)
    with pytest.raises(ModelFileError, match=cause):
        render(template)


def test_refusal_is_the_callers_error_and_stays_text():
    with pytest.raises(InputError, match="roles must alternate") as caught:
        render("{{ raise_exception('roles must alternate\n\x1b[2J') }}")
    assert str(caught.value).isprintable()


def test_an_empty_prompt_is_put_down_to_the_template():
    with pytest.raises(InputError, match="template makes an empty prompt"):
        render("{{ nothing }}")


@pytest.mark.parametrize("messages", [[], "hi", ["hi"], [{"role": "user"}], [HELLO[0] | {"name": b""}]])
def test_bad_messages(messages):
    with pytest.raises(InputError, match="message"):
        render("x", messages)


@pytest.mark.parametrize("template", [None, " ", 3, ["x"]])
def test_no_template(template):
    assert not has_chat_template({"tokenizer.chat_template": template})
    with pytest.raises(ModelFileError, match="no chat template"):
        render(template)
