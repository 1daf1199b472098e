"""Starts the binary named by STRATA_BIN on mini-next. `cargo xtask clients` builds it and runs these tests."""

import os
import re
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

MINI_NEXT = Path(__file__).parents[1] / "fixtures/mini-next/mini-next-q8_0.gguf"


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: list[str]
    reader: threading.Thread


@pytest.fixture(scope="session")
def start_server():
    """A function that starts a server with further arguments. All are killed when the tests end."""
    processes = []

    def start(*arguments, model=MINI_NEXT, port="0"):
        command = [os.environ["STRATA_BIN"], "serve", "-m", model, "--device", "cpu", "--threads", "1", "--port", port]
        environment = {name: value for name, value in os.environ.items() if name != "STRATA_API_KEY"}
        process = subprocess.Popen([*command, *arguments], stderr=subprocess.PIPE, text=True, env=environment)
        processes.append(process)
        log = []
        for line in process.stderr:
            log.append(line)
            if found := re.match(r"Serving on (\S+)", line):
                reader = threading.Thread(target=log.extend, args=[process.stderr], daemon=True)
                reader.start()
                return Server(found[1], process, log, reader)
        pytest.fail("the server did not start:\n" + "".join(log))

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def server(start_server):
    """The URL of a server with default settings."""
    return start_server().url


@pytest.fixture
def weather():
    """The name, description and schema of a function that mini-next can call."""
    properties = {"city": {"type": "string"}, "days": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["city", "days"]}
    return "get_weather", "Get the weather forecast for a city.", schema
