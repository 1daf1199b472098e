"""The browser, and pages in it. A test fails if a script throws, or if anything is requested from elsewhere."""

import json
import os
import shutil
import struct
import urllib.request
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from .kit import FIXTURES, PATIENCE_SECONDS, PLAIN_HOST, visit
from .relay import Relay

expect.set_options(timeout=1000 * PATIENCE_SECONDS)


@pytest.fixture(scope="package")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "install Chromium, or name it in CHROMIUM"
    arguments = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    with sync_playwright() as playwright:
        mapping = f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[*arguments, mapping])


@pytest.fixture
def new_context(browser):
    """A function that makes a browser profile with nothing stored in it."""
    contexts, faults = [], []

    def check(request):
        url = urlsplit(request.url)
        if url.scheme not in ("data", "blob") and url.hostname not in ("127.0.0.1", PLAIN_HOST):
            faults.append(request.url)

    def make(**options):
        context = browser.new_context(**options)
        context.set_default_timeout(1000 * PATIENCE_SECONDS)
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("request", check)
        contexts.append(context)
        return context

    yield make
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def tab(new_context):
    """A tab that has loaded nothing yet."""
    return new_context().new_page()


@pytest.fixture
def relay(server):
    with Relay(server) as relay:
        yield relay
        relay.shutdown()


@pytest.fixture
def page(tab, relay):
    """The open page, whose answers the test writes."""
    return visit(tab, relay.url)


@pytest.fixture(scope="package")
def seeing_model(tmp_path_factory, server):
    """The conformance model beside its tower. It has no chat template, so this copy borrows mini-next's."""
    with urllib.request.urlopen(f"{server}/props") as response:
        template = json.load(response)["chat_template"].encode()

    def entry(padding):
        key, value, string_type = b"tokenizer.chat_template", b"{#" + b" " * padding + b"#}" + template, 8
        return struct.pack("<Q", len(key)) + key + struct.pack("<IQ", string_type, len(value)) + value

    # GGUF counts its metadata in bytes 16 to 24. An entry of whole blocks of 32 bytes keeps the tensors aligned.
    model = (FIXTURES / "conformance/qwen4exp.gguf").read_bytes()
    count = struct.pack("<Q", struct.unpack("<Q", model[16:24])[0] + 1)
    folder = tmp_path_factory.mktemp("seeing")
    (folder / "seer.gguf").write_bytes(model[:16] + count + entry(-len(entry(0)) % 32) + model[24:])
    shutil.copy(FIXTURES / "conformance/qwen4exp-mmproj.gguf", folder / "mmproj.gguf")
    return folder / "seer.gguf"
