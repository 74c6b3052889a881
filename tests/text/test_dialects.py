"""What is learned from a chat template, and what is written into messages that it could not show."""

import pytest

from kvbaton.core.errors import RequestError, StartupError
from kvbaton.core.sampling import Constraint
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.text.chat import Conversation
from kvbaton.text.dialect import Dialect, DialectConfig
from kvbaton.text.formats import FORMATS
from kvbaton.text.tokenizer import Tokenizer
from kvbaton.text.tools import Tool, ToolChoice
from tests.text.dialects import FIRST_ROUND_ONLY, TEMPLATES, TOOLS
from tests.text.tokenizer_kinds import TEMPLATE, write_checkpoint

HELLO = [{"role": "user", "content": "hello"}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
HISTORY = [
    *HELLO,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "rain"},
]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    checkpoint = Checkpoint(str(write_checkpoint(tmp_path_factory.mktemp("model"))))
    tokenizer = Tokenizer(checkpoint)

    def make(template, **flags):
        dialect = Dialect(checkpoint, tokenizer, DialectConfig(template, **flags))

        def plan(chat, choice=ToolChoice(), content=None):  # noqa: B008
            ids = tokenizer.encode(dialect.render(chat), add_special_tokens=False)
            return dialect.plan(chat, ids, choice, content)

        return dialect, plan

    return make


@pytest.mark.parametrize(("name", "template"), [*TEMPLATES.items(), ("hermes", TEMPLATE)])
def test_the_format_is_found_and_the_model_sees_tools_calls_and_results(make, name, template):
    dialect, _ = make(template)
    assert dialect.format_name == name
    text = dialect.render(Conversation(HISTORY, tools=TOOLS))
    assert text.count("Forecast") == 1
    assert "rain" in text.partition(FORMATS[name].write([("weather", {"city": "Köln"})]))[2]


def test_a_template_that_reads_every_tools_parameters_gets_some(make):
    dialect, _ = make(
        "{% for t in tools %}{{ t.function.description }}{{ t.function.parameters.properties }}{% endfor %}"
    )
    assert dialect.render(Conversation(HELLO, tools=TOOLS)).endswith("}{}")


def test_with_an_unknown_format_calls_can_only_be_required(make):
    template = "{{ tools | tojson }}{% for m in messages %}[CALLS]{{ m | tojson }}{% endfor %}"
    _, plan = make(template)
    with pytest.raises(RequestError, match="--tool-call-parser"):
        plan(Conversation(HELLO), ToolChoice([Tool("f", {})]))
    assert all(plan(Conversation(HELLO), ToolChoice([Tool("f", {})], required=True)))
    with pytest.raises(StartupError, match="--tool-call-parser"):
        make(template, enable_auto_tool_choice=True)
    assert make(template, enable_auto_tool_choice=True, tool_call_parser="hermes")[0].format_name == "hermes"


@pytest.mark.parametrize(
    ("name", "flags", "chat", "thinking"),
    [
        ("hermes", {}, {}, "maybe"),
        ("hermes", {"reasoning_parser": "none"}, {}, None),
        ("hermes", {}, {"template_kwargs": {"enable_thinking": False}}, None),
        ("hermes", {}, {"reasoning_effort": "none"}, None),
        ("hermes", {"template_kwargs": {"enable_thinking": False}}, {}, None),
        ("deepseek_v3", {}, {}, "begun"),
        ("deepseek_v31", {}, {}, None),
        (
            "deepseek_v31",
            {"template_kwargs": {"thinking": False}},
            {"template_kwargs": {"thinking": True}},
            "begun",
        ),
        ("llama3_json", {}, {}, None),
        ("llama3_json", {"reasoning_parser": "deepseek_r1"}, {}, "maybe"),
    ],
)
def test_the_prompt_says_whether_the_answer_starts_with_reasoning(make, name, flags, chat, thinking):
    form, _ = make(TEMPLATES[name], **flags)[1](Conversation(HELLO, **chat))
    assert (form and form.thinking) == thinking


@pytest.mark.parametrize(
    ("begun", "thinking"), [("<think>" + "so " * 30, "begun"), ("<think>a</think>b", None)]
)
def test_a_continued_message_goes_on_where_it_stands(make, begun, thinking):
    chat = Conversation([*HELLO, {"role": "assistant", "content": begun}], False, continue_final_message=True)
    form, _ = make(TEMPLATES["hermes"])[1](chat)
    assert (form and form.thinking) == thinking


def test_a_form_waits_for_reasoning_that_has_begun_or_that_the_flag_allows(make):
    def grammar(name, **flags):
        return make(TEMPLATES[name], **flags)[1](Conversation(HELLO), content=Constraint("json_object", ""))[
            1
        ]

    assert grammar("hermes") is None
    assert "</think>" in grammar("hermes", reasoning_parser="qwen3")
    assert "</think>" in grammar("deepseek_v3")


def called(*ids, content=""):
    return {"role": "assistant", "content": content, "tool_calls": [CALL | {"id": each} for each in ids]}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def test_every_round_has_its_markers_though_the_template_writes_only_the_first_rounds(make):
    def written(count, *results):
        outputs = "\n".join(f"<｜tool▁output▁begin｜>{each}<｜tool▁output▁end｜>" for each in results)
        calls = FORMATS["deepseek_v3"].write([("weather", {"city": "Köln"})] * count)
        return f"{calls}</s><｜tool▁outputs▁begin｜>{outputs}<｜tool▁outputs▁end｜>"

    dialect, _ = make(FIRST_ROUND_ONLY)
    messages = [*HELLO, called("1"), result("1", "a</think>"), called("2", "3", content="More.")]
    messages += [result("2", "b"), result("3", "c")]
    text = f"[user]hello[assistant]{written(1, 'a</think>')}More.{written(2, 'b', 'c')}"
    assert dialect.render(Conversation(messages)) == text
    messages += [{"role": "assistant", "content": "Dry."}, *HELLO]
    assert dialect.render(Conversation(messages)) == f"{text}Dry.</s>[user]hello[assistant]"


def test_a_template_for_one_call_at_a_time_gets_each_call_with_its_result(make):
    dialect, _ = make(TEMPLATES["llama3_json"])
    call = FORMATS["llama3_json"].write([("weather", {"city": "Köln"})])
    text = dialect.render(Conversation([*HELLO, called("1", "2"), result("2", "b"), result("1", "a")]))
    assert text == f"[user]hello[assistant]{call}[tool]a[assistant]{call}[tool]b[assistant]"


def test_a_template_that_wants_ids_of_nine_characters_gets_them(make):
    check = "{% for m in messages %}{% for call in m.tool_calls %}{% if call.id | length != 9 %}"
    dialect, _ = make(
        check + "{{ raise_exception('no') }}{% endif %}{% endfor %}{% endfor %}" + TEMPLATES["hermes"]
    )
    assert "Köln" in dialect.render(Conversation([*HELLO, called("call_1"), result("call_1", "a")]))


@pytest.mark.parametrize(
    ("name", "effort", "ending"),
    [
        ("deepseek_v31", "low", "<think>"),
        ("deepseek_v31", "none", "</think>"),
        ("deepseek_v3", "high", "<think>\n"),
        ("deepseek_v3", "none", "<think>\n\n</think>\n\n"),
        ("llama3_json", "low", ""),
    ],
)
def test_an_effort_switches_reasoning_where_the_template_has_no_levels(make, name, effort, ending):
    text = make(TEMPLATES[name])[0].render(Conversation(HELLO, reasoning_effort=effort))
    assert text == f"[user]hello[assistant]{ending}"


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATES["hermes"]], ids=["no_tools", "tools"])
def test_a_users_words_join_a_result_only_if_the_template_counts_that_as_the_users_turn(make, template):
    def refusing(condition):
        return f"{{% for m in messages if {condition} %}}{{{{ raise_exception('no') }}}}{{% endfor %}}"

    chat = Conversation(
        [*HISTORY, {"role": "user", "content": "more"}, {"role": "system", "content": "late"}]
    )
    strict, _ = make(refusing("'more' in m.content and 'rain' not in m.content") + template)
    assert "rain\n\nmore\n\nlate" in strict.render(chat)
    lenient, _ = make(refusing("m.role == 'system'") + template)
    text = lenient.render(chat)
    assert "more\n\nlate" in text and "rain\n\nmore" not in text


@pytest.mark.parametrize(("effort", "level"), [("none", "none"), ("low", "high"), ("max", "high")])
def test_a_template_with_few_levels_gets_the_nearest(make, effort, level):
    levels = "{{ reasoning_effort if reasoning_effort in ('none', 'high') else raise_exception('no') }}"
    template = "{% set reasoning_effort = reasoning_effort or 'none' %}" + levels + TEMPLATES["mistral"]
    assert make(template)[0].render(Conversation(HELLO, reasoning_effort=effort)).startswith(level)


def test_words_that_a_template_would_put_after_the_awaited_results_count_as_reasoning(make):
    template = TEMPLATES["gemma4"].replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    dialect, _ = make(template + "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}")
    messages = [*HELLO, called("1", content="Wait."), result("1", "a")]
    assert "thought\nWait.<channel|><|tool_call>" in dialect.render(Conversation(messages))
    assert dialect.render(Conversation(messages + HELLO)).endswith("Wait.")


def test_a_template_with_no_system_role_gets_its_text_from_the_user(make):
    dialect, _ = make("{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATE)
    text = dialect.render(Conversation([{"role": "system", "content": "Be brief."}, *HELLO]))
    assert text == "<s>user: Be brief.\n\nhello</s>assistant:"
