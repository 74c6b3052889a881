"""A chat template for each format of tool calls, with the habits of the published ones, and calls to make."""

from tokenizers import Tokenizer

from kvbaton.text.formats import FORMATS, REASONING_FORMATS
from kvbaton.text.tools import MARKERS
from tests.text.tokenizer_kinds import write_checkpoint


def _template(message, opening="", tools="{% if tools %}{{ tools | tojson }}{% endif %}"):
    turns = "{% for m in messages %}[{{ m.role }}]" + message + "{% endfor %}"
    return tools + turns + "{% if add_generation_prompt %}[assistant]" + opening + "{% endif %}"


def _calls(call):
    return "{% for call in m.tool_calls %}{% set f = call.function %}" + call + "{% endfor %}"


def _deepseek(call):
    calls = _calls("<｜tool▁call▁begin｜>" + call + "<｜tool▁call▁end｜>")
    return "{% if m.tool_calls %}<｜tool▁calls▁begin｜>" + calls + "<｜tool▁calls▁end｜>{% endif %}"


_HERMES = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
_XML = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_FENCED = "function<｜tool▁sep｜>{{ f.name + '\\n```json\\n' + f.arguments + '\\n```' }}"
_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key in v %}{{ key }}:{{ value(v[key]) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _glm(gap):
    pair = "<arg_key>{{ key }}</arg_key>GAP<arg_value>{{ v if v is string else v | tojson }}</arg_value>GAP"
    call = (
        "<tool_call>{{ f.name }}GAP{% for key, v in f.arguments | items %}"
        + pair
        + "{% endfor %}</tool_call>"
    )
    return "{{ m.reasoning_content }}{{ m.content }}" + _calls(call.replace("GAP", gap))


TEMPLATES = {
    "hermes": _template(
        "{{ m.reasoning_content }}{{ '' + m.content }}" + _calls(_HERMES),
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "qwen3_coder": _template("{{ m.content }}" + _calls(_XML)),
    "llama3_json": _template(
        "{% if m.tool_calls and m.tool_calls[1:] %}{{ raise_exception('One call at a time') }}{% endif %}"
        "{{ m.content }}" + _calls('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    ),
    # These two list no tools, and want arguments as text. The first looks for calls where content is null.
    "deepseek_v3": _template(
        "{% if m.content is none %}" + _deepseek(_FENCED) + "{% else %}{{ m.content }}{% endif %}",
        "<think>\n",
        tools="",
    ),
    "deepseek_v31": _template(
        "{{ m.content }}" + _deepseek("{{ f.name + '<｜tool▁sep｜>' + f.arguments }}"),
        "{{ '<think>' if thinking else '</think>' }}",
        tools="",
    ),
    # It takes reasoning as a part of the content, and ids of nine characters.
    "mistral": _template(
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}"
        "{% endfor %}{% endif %}"
        + _calls(
            "{{ raise_exception('Wrong id') if call.id | length != 9 }}"
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
        )
    ),
    "glm45": _template(_glm("\n"), "{% if enable_thinking is false %}\n<think></think>{% endif %}"),
    "glm47": _template(_glm(""), "{{ '</think>' if enable_thinking is false else '<think>' }}"),
    "gemma4": _GEMMA_VALUE
    + _template(
        "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}{{ m.content }}"
        + _calls("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
        "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}",
    ),
}
HARMONY = (
    "<|start|>system<|message|>Effort {{ reasoning_effort or 'medium' }}."
    "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}<|end|>"
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if '<|channel|>final<|message|>' in m.content or (m.tool_calls and m.content and m.thinking) %}"
    "{{ raise_exception('no') }}{% elif m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{% if m.thinking or m.content %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking or m.content }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% elif loop.first or m.role not in ('system', 'developer') %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
"""As gpt-oss's own, it shows a message's first call only, and a system message only if that comes first."""
FIRST_ROUND_ONLY = (
    "{% set seen = namespace(result=false, last='') %}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ '\\n' if seen.result else '<｜tool▁outputs▁begin｜>' }}"
    "<｜tool▁output▁begin｜>{{ m.content }}<｜tool▁output▁end｜>{% set seen.result = true %}"
    "{% elif m.role != 'assistant' %}[{{ m.role }}]{{ m.content }}"
    "{% elif m.content is none %}[assistant]" + _deepseek(_FENCED) + "</s>"
    "{% else %}{{ '<｜tool▁outputs▁end｜>' if seen.last == 'tool' else '[assistant]' }}"
    "{{ m.content.split('</think>')[-1] }}</s>{% endif %}{% set seen.last = m.role %}{% endfor %}"
    "{% if seen.last == 'tool' %}<｜tool▁outputs▁end｜>{% elif add_generation_prompt %}[assistant]{% endif %}"
)
"""Has the fault of V3's and R1's own templates."""

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["c", "celsius"]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "at": {"$ref": "#/$defs/point"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"point": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather_now"}},
]
ARGUMENTS = {"city": ' 12 "é" \\ }\n🙂\n', "days": 3, "unit": "c", "note": None, "at": [True]}
_JSON = '{"city": " 12 \\"é\\" \\\\ }\\n🙂\\n", "days": 3, "unit": "c", "note": null, "at": [true]}'
CALLS = [("weather", ARGUMENTS), ("weather_now", {})]
_GLM = (
    f"<tool_call>weather|<arg_key>city</arg_key>|<arg_value>{ARGUMENTS['city']}</arg_value>|"
    "<arg_key>days</arg_key>|<arg_value>3</arg_value>|<arg_key>unit</arg_key>|<arg_value>c</arg_value>|"
    "<arg_key>note</arg_key>|<arg_value>null</arg_value>|<arg_key>at</arg_key>|<arg_value>[true]</arg_value>|"
    "</tool_call>|<tool_call>weather_now|</tool_call>"
)
WRITTEN = {
    "hermes": f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>',
    "qwen3_coder": f"<tool_call>\n<function=weather>\n<parameter=city>\n{ARGUMENTS['city']}\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n<parameter=unit>\nc\n</parameter>\n"
    "<parameter=note>\nNone\n</parameter>\n"
    "<parameter=at>\n[true]\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=weather_now>\n</function>\n</tool_call>",
    "llama3_json": f'<|python_tag|>{{"name": "weather", "parameters": {_JSON}}}; '
    '{"name": "weather_now", "parameters": {}}',
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
    f"```json\n{_JSON}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather_now\n"
    "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_JSON}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>weather_now<｜tool▁sep｜>{}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "mistral": f"[TOOL_CALLS]weather[CALL_ID]a1B2c4D5e[ARGS]{_JSON}[TOOL_CALLS]weather_now[ARGS]{{}}",
    "glm45": _GLM.replace("|", "\n"),
    "glm47": _GLM.replace("|", ""),
    "gemma4": f'<|tool_call>call:weather{{at:[true],city:<|"|>{ARGUMENTS["city"]}<|"|>,days:3,note:null,'
    'unit:<|"|>c<|"|>}<tool_call|><|tool_call>call:weather_now{}<tool_call|>',
}
"""`CALLS`, as each kind of model writes them."""


ALL_MARKERS = sorted(
    {*MARKERS}.union(*(each.markers for each in [*FORMATS.values(), *REASONING_FORMATS.values()]))
)


def write_dialect(folder, name, markers=True):
    """With `markers`, those are special tokens; otherwise a model spells them. It may also list them."""
    write_checkpoint(folder, chat_template=HARMONY if name == "openai" else TEMPLATES[name])
    if markers is True:
        format = FORMATS[name]
        markers = [*MARKERS, *format.markers, *format.stops]
        markers += REASONING_FORMATS[name].markers if name in REASONING_FORMATS else ()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(markers or [])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
