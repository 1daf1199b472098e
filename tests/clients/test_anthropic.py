"""The official Anthropic SDK, set to check every response against its own types."""

import anthropic
import pydantic
import pytest

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
FORECAST = [{"role": "user", "content": "What is the weather in Paris for 3 days?"}]
GREEDY = {"model": "any", "max_tokens": 2000, "extra_body": {"temperature": 0}}


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture
def client(server):
    return anthropic.Anthropic(base_url=server, api_key="none", max_retries=0, _strict_response_validation=True)


def test_models(client):
    (model,) = client.models.list()
    assert model.max_input_tokens == 16_384


def test_message_and_its_token_count(client):
    answer = client.messages.create(messages=CAPITAL, **GREEDY)
    assert [block.text for block in answer.content] == ["The capital of France is Paris."]
    count = client.messages.count_tokens(model="any", messages=CAPITAL).input_tokens
    assert count == answer.usage.input_tokens + answer.usage.cache_read_input_tokens == 19


def test_streams_thinking_and_a_call_and_reads_its_result(client, weather):
    tools = [dict(zip(["name", "description", "input_schema"], weather))]
    settings = {"tools": tools, "thinking": {"type": "enabled", "budget_tokens": 1024}, **GREEDY}
    with client.messages.stream(messages=FORECAST, **settings) as stream:
        first = stream.get_final_message()
    thinking, call = first.content
    assert thinking.signature and "get_weather" in thinking.thinking
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Paris", "days": 3})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sunny"}]}
    history = [*FORECAST, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    with client.messages.stream(messages=history, **settings) as stream:
        assert "".join(stream.text_stream) == "Weather in Paris: sunny"
        assert stream.get_final_message().usage.cache_read_input_tokens > 0


def test_structured_output(client):
    question = [{"role": "user", "content": "Give me JSON for Alice, age 30."}]
    answer = client.messages.parse(messages=question, output_format=Person, **GREEDY)
    assert answer.parsed_output == Person(name="Alice", age=30)


def test_overflow(client):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(messages=[{"role": "user", "content": "1" * 20_000}], stream=True, **GREEDY)
