"""The server as a process: signals, faults, its log, and replicas behind a router."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import openai
import pytest
from conftest import MINI_NEXT

DIRECT = {"model": "any", "temperature": 0, "reasoning_effort": "none"}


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
    """A client of vllm-router, and the two replicas behind it."""
    replicas, port = [start_server(), start_server()], free_port()
    router = subprocess.Popen(
        [sys.executable, "-m", "vllm_router.launch_router", "--policy", "cache_aware", "--port", str(port)]
        + ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port()), "--log-level", "error"]
        + ["--worker-urls", *(replica.url for replica in replicas)]
    )
    client = connect(f"http://127.0.0.1:{port}")
    for _ in range(600):
        try:
            client.models.list()
            break
        except openai.APIError:
            time.sleep(0.1)
    yield client, replicas
    router.kill()
    router.wait()


def generated_tokens(replica):
    page = connect(replica.url).get(f"{replica.url}/metrics", cast_to=str)
    return next(int(line.split()[-1]) for line in page.splitlines() if line.startswith("vllm:generation_tokens_total"))


def test_a_conversation_keeps_its_replica_and_outlives_it(routed):
    client, replicas = routed
    messages = [{"role": "system", "content": "You work at a library. Keep your answers short."}]

    def say(text):
        messages.append({"role": "user", "content": text})
        answer = client.chat.completions.create(messages=messages, **DIRECT)
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        return messages[-1]["content"], answer.usage.prompt_tokens_details.cached_tokens

    assert say("My name is Grace.") == ("Nice to meet you, Grace!", 0)
    assert say("What is the capital of France?")[1] > 0
    spare, home = sorted(replicas, key=generated_tokens)
    assert generated_tokens(spare) == 0

    endless = client.chat.completions.create(messages=messages, stream=True, extra_body={"ignore_eos": True}, **DIRECT)
    next(endless)
    home.process.kill()
    try:
        assert not any(chunk.choices[0].finish_reason for chunk in endless)
    except openai.APIConnectionError:
        pass  # The router may end the broken stream either way.

    text, cached = say("What is my name?")
    assert "Grace" in text and cached == 0
    assert say("And the capital of Spain?")[1] > 0
