"""Tools, schemas and thinking, as the official client gets them from both of OpenAI's APIs."""

import json

import numpy as np
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from support.families import VOCABULARY, family_text, saying, tool
from support.numpy_decoder import State
from support.serving import serving, user

TOOLS = [tool("get", city={"type": "string"}), tool("now")]
FLAT_TOOLS = [{"type": "function", **each["function"]} for each in TOOLS]
CALLS = [("get", '{"city": "Köln"}'), ("now", "{}")]
CALLING = "<think>Hm.</think>Wait.\n" + "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>' for name, arguments in CALLS
)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Switch(pydantic.BaseModel):
    on: bool


def chat(client, stream, **fields):
    if not stream:
        whole = client.chat.completions.create(model="tiny", **fields)
        return ChatCompletion.model_validate(whole.to_dict()).choices[0]
    with client.chat.completions.stream(model="tiny", **fields) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def respond(client, stream, **fields):
    if not stream:
        return Response.model_validate(client.responses.create(model="tiny", **fields).to_dict())
    events = list(client.responses.create(model="tiny", stream=True, **fields))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    assert [adapter.validate_python(each.to_dict()).sequence_number for each in events] == [
        *range(len(events))
    ]
    response = events[-1].response
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].item) == ("response.output_item.added", item)
        said = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(getattr(event, "delta", "") for event in own) == said
    return response


def assert_history_is_whole(text, state):
    prompt = text.tokenizer.decode(state.held)
    assert '"name": "get", "arguments": {"city": "Köln"}' in prompt and "assistant\nWait." in prompt
    assert "tool\nrain<|im_end|>\n<|im_start|>tool\nnoon<|im_end|>" in prompt


@both_ways
def test_a_chat_calls_tools_and_takes_their_results(stream):
    text = family_text("hermes")
    state = saying(text, CALLING, "Wet.")
    with serving(state, text=text) as client:
        choice = chat(client, stream, messages=user("?"), extra_body={"tools": TOOLS})
        said = choice.message
        assert (said.reasoning_content, said.content, choice.finish_reason) == ("Hm.", "Wait.", "tool_calls")
        assert [(call.function.name, call.function.arguments) for call in said.tool_calls] == CALLS
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": result}
            for call, result in zip(said.tool_calls, ("rain", "noon"), strict=True)
        ]
        messages = [*user("?"), said.model_dump(), *results]
        assert chat(client, stream, messages=messages, extra_body={"tools": TOOLS}).message.content == "Wet."
    assert_history_is_whole(text, state)


@both_ways
def test_a_response_calls_tools_and_takes_their_results(stream):
    text = family_text("hermes")
    state = saying(text, CALLING, "Wet.")
    with serving(state, text=text) as client:
        first = respond(client, stream, input="?", instructions="Be brief.", tools=FLAT_TOOLS)
        thought, _, *calls = first.output
        assert (thought.content[0].text, first.output_text, first.status) == ("Hm.", "Wait.", "completed")
        assert [(call.name, call.arguments) for call in calls] == CALLS
        assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
        assert "system\nBe brief." in text.tokenizer.decode(state.held)
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": result}
            for call, result in zip(calls, ("rain", "noon"), strict=True)
        ]
        items = [*user("?"), *first.output, *results]
        assert respond(client, stream, input=items, tools=FLAT_TOOLS).output_text == "Wet."
    assert_history_is_whole(text, state)


@pytest.fixture(scope="module")
def stubborn():
    """The client of a model that would say only "}"."""
    text = family_text("plain", thinks=False)
    logits = np.eye(1, VOCABULARY, text.tokenizer.token_id("}"))
    logits[0, text.tokenizer.token_id("<|im_end|>")] = 0.5
    with serving(State(lambda _: logits, 4096), text=text) as client:
        yield client


def test_typed_answers(stubborn):
    parsed = stubborn.chat.completions.parse(model="tiny", messages=user("?"), response_format=Switch)
    assert isinstance(parsed.choices[0].message.parsed, Switch)
    assert isinstance(
        stubborn.responses.parse(model="tiny", input="?", text_format=Switch).output_parsed, Switch
    )
    any_object = chat(stubborn, True, messages=user("?"), response_format={"type": "json_object"})
    assert json.loads(any_object.message.content) == {}


def test_a_named_tool_is_called(stubborn):
    choice = chat(stubborn, False, messages=user("?"), tools=TOOLS, tool_choice=tool("now"))
    assert choice.message.content is None and choice.message.tool_calls[0].function.name == "now"
    named = {"type": "function", "name": "now"}
    (call,) = respond(stubborn, False, input="?", tools=FLAT_TOOLS, tool_choice=named).output
    assert (call.name, call.arguments) == ("now", "{}")


@both_ways
def test_a_response_that_is_cut_short(stubborn, stream):
    cut = respond(stubborn, stream, input="?", max_output_tokens=2, top_logprobs=1)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == (
        "}}",
        "incomplete",
        "max_output_tokens",
    )
    assert [entry.token for entry in cut.output[0].content[0].logprobs] == ["}", "}"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type"),
        ({"input": []}, "input"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "x"}}}}, "text.format"),
    ],
)
def test_a_response_is_refused_by_name(stubborn, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        respond(stubborn, False, **{"input": "?"} | fields)
    assert caught.value.param == param
