"""The server as a process: signals, faults, its log, and replicas behind a router."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import openai
import pytest
from conftest import MINI_NEXT

DIRECT = {"model": "mini-next", "temperature": 0, "reasoning_effort": "none"}


def connect(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120)


def ask(client, text, **settings):
    return client.chat.completions.create(messages=[{"role": "user", "content": text}], **DIRECT, **settings)


def test_sigterm_lets_the_answer_end_and_no_prompt_is_logged(start_server):
    server = start_server()
    chunks = ask(connect(server.url), "Count from 1 to 200", stream=True)
    server.process.send_signal(signal.SIGTERM)
    assert "199, 200" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert server.process.wait(60) == 0
    assert "Count from" not in "".join(server.log)


def test_each_request_leaves_one_line_without_its_text(start_server):
    server = start_server("--no-think", "--max-tokens", "4", "--alias", "mine")
    client = connect(server.url)
    assert [model.id for model in client.models.list()] == ["mine"]
    question = [{"role": "user", "content": "Repeat: walrus"}]
    client.chat.completions.create(model="mine", messages=question, max_tokens=2)
    for secret in [
        {"temperature": "walrus"},
        {"response_format": {"type": "json_object", "schema": {"type": "walrus"}}},
    ]:
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(model="mine", messages=question, **secret)
    stored = client.responses.create(model="mine", input="Count from 1 to 20")
    assert client.responses.retrieve(stored.id).usage.output_tokens == 4
    with ask(client, "Tell me a story", stream=True, max_tokens=9999, extra_body={"ignore_eos": True}) as chunks:
        next(chunks)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0
    server.reader.join()
    lines = [line for line in server.log if re.match(r"\d{4}-\d\d-\d\dT\S+Z ", line)]
    expected = [
        r"GET /v1/models 200 in",
        r"POST /v1/chat/completions 200 in \S+ s; cached 0, read \d+ at \d+ tokens/s, wrote 2 at \S+ tokens/s: length",
        r"400 in \S+ s; `temperature` has the wrong type",
        r"400 in \S+ s; a schema cannot be enforced",
        r"POST /v1/responses 200",
        r"GET /v1/responses/{id} 200",
        r"wrote \d+: the client hung up",
    ]
    assert [sum(bool(re.search(pattern, line)) for line in lines) for pattern in expected] == [1] * len(lines), lines
    assert "walrus" not in "".join(server.log)


def test_a_fault_fails_the_running_request_and_ends_the_process(start_server, tmp_path):
    model = shutil.copyfile(MINI_NEXT, tmp_path / "model.gguf")
    server = start_server(model=model)
    chunks = ask(connect(server.url), "Tell me a story", stream=True, extra_body={"ignore_eos": True})
    # The n-gram table is read from the file at every step, so this fails the engine as a lost device would.
    os.truncate(model, 0)
    with pytest.raises(openai.APIError, match="the engine has stopped"):
        list(chunks)
    assert server.process.wait(60) == 1


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def routed(start_server):
    """A client of the router, and the two replicas behind it."""
    replicas, port = [start_server(), start_server()], free_port()
    router = subprocess.Popen(
        [sys.executable, "-m", "smg.launch_router", "--policy", "cache_aware", "--cb-failure-threshold", "2"]
        + ["--host", "127.0.0.1", "--port", str(port), "--disable-tokenizer-autoload", "--log-level", "error"]
        + ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        + ["--worker-urls", *(replica.url for replica in replicas)]
    )
    client = connect(f"http://127.0.0.1:{port}")
    for _ in range(600):
        try:
            ask(client, "Hello!")
            break
        except openai.APIError:
            time.sleep(0.1)
    yield client, replicas
    router.kill()
    router.wait()


def generated_tokens(replica):
    page = connect(replica.url).get(f"{replica.url}/metrics", cast_to=str)
    return next(int(line.split()[-1]) for line in page.splitlines() if line.startswith("vllm:generation_tokens_total"))


class Conversation:
    def __init__(self, client, replicas, number):
        """Opens with a turn like no other conversation's, and notes which replica answered."""
        self.client, self.messages = client, []
        before = [generated_tokens(replica) for replica in replicas]
        self.say(f"Repeat: {str(number) * 40}")
        (self.home,) = [replica for replica, count in zip(replicas, before) if generated_tokens(replica) > count]

    def say(self, text):
        """The answer, and whether the earlier turns came from the cache."""
        self.messages.append({"role": "user", "content": text})
        answer = self.client.chat.completions.create(messages=self.messages, max_tokens=100, **DIRECT)
        self.messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        return self.messages[-1]["content"], answer.usage.prompt_tokens_details.cached_tokens > 40


def test_conversations_keep_their_replicas_and_outlive_them(routed):
    client, replicas = routed
    by_replica = {}
    for number in range(10, 60):
        conversation = Conversation(client, replicas, number)
        by_replica[conversation.home.url] = conversation
        if len(by_replica) == 2:
            break
    doomed, spared = by_replica.values()
    for conversation in [doomed, spared] * 3:
        assert conversation.say("What is the capital of France?") == ("The capital of France is Paris.", True)

    history = [*doomed.messages, {"role": "user", "content": "Tell me a story"}]
    endless = client.chat.completions.create(messages=history, stream=True, extra_body={"ignore_eos": True}, **DIRECT)
    next(endless)
    doomed.home.process.kill()
    # The router may end the broken stream with or without an error.
    with contextlib.suppress(openai.APIError):
        assert not any(chunk.choices[0].finish_reason for chunk in endless)

    tokyo = "The capital of Japan is Tokyo."
    answers = [conversation.say("What is the capital of Japan?") for conversation in [doomed, spared, doomed]]
    assert answers == [(tokyo, False), (tokyo, True), (tokyo, True)]
