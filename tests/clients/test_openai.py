"""The official OpenAI SDK, set to check every response against its own types."""

import json

import openai
import pydantic
import pytest

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
FORECAST = [{"role": "user", "content": "What is the weather in Paris for 3 days?"}]
PERSON = [{"role": "user", "content": "Give me JSON for Alice, age 30."}]
PARIS = "The capital of France is Paris."
GREEDY = {"model": "any", "temperature": 0}


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def function(weather):
    return dict(zip(["name", "description", "parameters"], weather), strict=False)


def test_models(client):
    (model,) = client.models.list()
    assert client.models.retrieve(model.id).id == model.id


def test_chat(client):
    answer = client.chat.completions.create(messages=CAPITAL, logprobs=True, top_logprobs=2, **GREEDY)
    assert answer.choices[0].message.content == PARIS
    assert "".join(entry.token for entry in answer.choices[0].logprobs.content) == PARIS
    assert answer.usage.completion_tokens_details.reasoning_tokens > 0


def test_chat_streams_a_call_and_reads_its_result(client, function):
    settings = {"tools": [{"type": "function", "function": function}], "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(messages=FORECAST, **settings, **GREEDY) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris", "days": 3}

    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    with client.chat.completions.stream(messages=[*FORECAST, message, result], **settings, **GREEDY) as stream:
        answer = stream.get_final_completion()
    assert answer.choices[0].message.content == "Weather in Paris: sunny"
    assert answer.usage.prompt_tokens_details.cached_tokens > 0


def test_chat_structured_output(client):
    answer = client.chat.completions.parse(messages=PERSON, response_format=Person, **GREEDY)
    assert answer.choices[0].message.parsed == Person(name="Alice", age=30)


def test_completions(client, server):
    whole = client.completions.create(prompt="Once upon a time", logprobs=2, **GREEDY).choices[0]
    assert whole.finish_reason == "length"
    # The SDK's type has no room for the null finish reason that every chunk but the last carries.
    lenient = openai.OpenAI(base_url=f"{server}/v1", api_key="none")
    chunks = lenient.completions.create(prompt="Once upon a time", stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text


def test_responses(client):
    answer = client.responses.create(input=CAPITAL, instructions="You are a careful tutor.", **GREEDY)
    assert (answer.status, answer.output_text) == ("completed", PARIS)
    assert [item.type for item in answer.output] == ["reasoning", "message"]


def test_responses_stream_a_call_and_read_its_result(client, function):
    tools = [{"type": "function", **function}, {"type": "web_search"}]
    with client.responses.stream(input=FORECAST, tools=tools, **GREEDY) as stream:
        output = stream.get_final_response().output
    assert json.loads(output[-1].arguments) == {"city": "Paris", "days": 3}

    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "sunny"}
    with client.responses.stream(input=[*FORECAST, *output, result], tools=tools, **GREEDY) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
    assert text == "Weather in Paris: sunny"


def test_responses_structured_output(client):
    assert client.responses.parse(input=PERSON, text_format=Person, **GREEDY).output_parsed == Person(
        name="Alice", age=30
    )


def test_overflow(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(messages=[{"role": "user", "content": "1" * 20_000}], stream=True, **GREEDY)
    assert raised.value.code == "context_length_exceeded"
