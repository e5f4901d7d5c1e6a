"""A model that babbles, or would rather do anything else, still gives what its schema asks for."""

import json
import sys

import jsonschema
import numpy as np
import pydantic
import pytest
from support.families import FAMILIES, VOCABULARY, family_text, saying, tool
from support.numpy_decoder import State
from support.serving import user

from iron.errors import MissingDependencyError, SchemaError

PLACE = {"type": "object", "properties": {"x": {"type": "boolean"}}, "additionalProperties": False}
PROPERTIES = {
    "note": {"type": "string"},
    "unit": {"type": "string", "enum": ["1", "true", "°C"]},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
    "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["unit", "days"],
    "additionalProperties": False,
    "$defs": {"place": PLACE},
}
STRICT = [{"name": "get", "parameters": SCHEMA, "strict": True}, tool("now", strict=True)]
each_family = pytest.mark.parametrize("family", FAMILIES)


def babbler(text, seed, begins=""):
    """Random logits, which lean to what closes a string or a thought, so that an answer ends."""
    random, script = np.random.default_rng(seed), text.tokenizer.encode(begins)
    closers = [
        '"',
        "</think>",
        "\n</parameter>",
        '<|"|>',
        "<channel|>",
        "[/THINK]",
        "<|end|><|start|>assistant",
    ]
    closers = [
        closer for closer in closers if text.dialect.thoughts.closing == closer or "hink" not in closer
    ]

    def logits(_):
        if not script and random.random() < 0.3:
            script.extend(text.tokenizer.encode(str(random.choice(closers))))
        values = random.normal(size=(1, VOCABULARY))
        values[0, script.pop(0) if script else min(text.ends)] += 20
        return values

    return State(logits, 8192)


def finished(family, seed, begins="", prompt_end="", **settings):
    text = family_text(family, prompt_end)
    answer = text.generate(babbler(text, seed, begins), user("?"), max_tokens=4000, **settings)
    list(answer)
    assert answer.finish_reason != "length"
    return answer


def assert_valid_calls(answer):
    assert answer.finish_reason == "tool_calls"
    for call in answer.calls:
        empty = {"type": "object", "additionalProperties": False}
        jsonschema.validate(json.loads(call.arguments), {"get": SCHEMA, "now": empty}[call.name])


@each_family
def test_an_answer_fits_its_schema(family):
    opening = family_text(family).dialect.thoughts.opening
    for seed in range(2):
        answer = finished(family, seed, opening * (seed % 2), schema=SCHEMA, stop=['"', ":"])
        jsonschema.validate(json.loads(answer.text), SCHEMA)


@each_family
@pytest.mark.parametrize("seeds", [[0], pytest.param([1, 2, 3], marks=pytest.mark.extensive)], ids=len)
def test_a_required_call_fits_its_schema(family, seeds):
    for seed in seeds:
        answer = finished(family, seed, tools=STRICT, tool_choice="required")
        assert_valid_calls(answer)
        assert not answer.text
        answer = finished(family, seed, tools=STRICT, tool_choice={"type": "function", "name": "get"})
        assert_valid_calls(answer)
        assert [call.name for call in answer.calls] == ["get"]


@each_family
def test_a_strict_tool_leaves_the_choice_to_the_model_but_not_the_arguments(family):
    dialect = family_text(family).dialect
    start, opening = dialect.calls.start + dialect.calls.before_name, dialect.thoughts.answer_opening
    thought = dialect.thoughts.opening + f"Maybe {dialect.calls.start}?" + dialect.thoughts.closing
    for settings in ({}, {"schema": PLACE}):
        assert_valid_calls(finished(family, 0, start, tools=STRICT, **settings))
        assert_valid_calls(finished(family, 1, thought + start, tools=STRICT, **settings))
        words = '{"x": true}' if settings else "No need."
        answer = finished(family, 2, f"{thought}{opening}{words}<|im_end|>", tools=STRICT, **settings)
        assert (answer.text, answer.calls) == (words, []) and answer.thinking.startswith("Maybe")


def test_the_answer_follows_a_thought_that_the_template_opened():
    answer = finished("qwen3.5", 0, "Hm.</think>\n\n", "<think>\n", schema={"enum": [3]})
    assert (answer.thinking, answer.text) == ("Hm.", "3")


def test_allowed_tools_narrow_the_choice():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("now")]}}
    answer = finished("hermes", 0, '<tool_call>\n{"name": "get', tools=STRICT, tool_choice=choice)
    assert {call.name for call in answer.calls} == {"now"}


@pytest.mark.parametrize("space", [" ", "\n", "\t"])
def test_white_space_cannot_fill_an_answer(space):
    text = family_text("plain")
    logits = np.eye(1, VOCABULARY, text.tokenizer.encode(space)[0]) * 9
    logits[0, text.tokenizer.encode("\n")[0]] += 1
    answer = text.generate(
        State(lambda _: logits, 4096), "x", schema=PLACE | {"required": ["x"]}, max_tokens=200
    )
    assert json.loads("".join(answer)).keys() == {"x"} and answer.finish_reason == "stop"


def test_a_pydantic_model_is_a_schema():
    class Person(pydantic.BaseModel, extra="forbid"):
        age: int = pydantic.Field(ge=0, le=99)

    Person.model_validate_json(finished("plain", 0, schema=Person).text)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"enum": ["a" * 70_000]}, "the most we take is 65,536"),
        ({"d": {n: {"items": {"$ref": f"#/d/{n + 1}"}} for n in range(1600)}, "$ref": "#/d/0"}, "depths"),
        ({"const": {1, 2}}, "not JSON"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused_with_its_cause(schema, cause):
    with pytest.raises(SchemaError, match=cause):
        finished("hermes", 0, schema=schema)
    with pytest.raises(SchemaError, match=cause):
        finished("qwen3.5", 0, tools=[tool("f", strict=True, a=schema)])


def test_a_tool_that_is_not_strict_is_offered_whatever_its_schema():
    text = family_text("plain")
    said = '<tool_call>\n{"name": "f", "arguments": {"a": [1]}}\n</tool_call>'
    answer = text.generate(saying(text, said), user("?"), tools=[tool("f", a={"uniqueItems": True})])
    list(answer)
    assert answer.calls[0].arguments == '{"a": [1]}'


def test_only_constraints_need_llguidance(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    monkeypatch.delitem(sys.modules, "iron.llm.grammar", raising=False)
    assert finished("plain", 0, "Hi.<|im_end|>", tools=[tool("f")]).text == "Hi."
    with pytest.raises(MissingDependencyError, match="pip install llguidance"):
        finished("plain", 0, schema={})


@pytest.mark.parametrize(("favourite", "calls"), [("<", True), ("Y", False)])
def test_a_model_that_was_taught_the_convention_answers_when_it_would_speak(favourite, calls):
    text = family_text("plain", thinks=False)
    logits = np.eye(1, VOCABULARY, text.tokenizer.token_id("<"))
    logits[0, text.tokenizer.token_id(favourite)] = 2
    answer = text.generate(State(lambda _: logits, 4096), user("?"), tools=STRICT, schema=PLACE, max_tokens=1)
    assert "".join(answer) == ("<" if calls else "{")
