"""What a user does on the page."""

import json
import queue
import time
from pathlib import Path

from playwright.sync_api import expect

FIXTURES = Path(__file__).parents[2] / "fixtures"
PICTURE = FIXTURES / "conformance/vision.png"
PATIENCE_SECONDS = 60
PLAIN_HOST = "phone.test"
"""The browser finds this name at 127.0.0.1, but does not trust it as it does that address."""


def visit(page, url):
    page.goto(url)
    expect(page.locator("#model")).not_to_be_empty()
    return page


def reload(page):
    page.reload()
    expect(page.locator("#model")).not_to_be_empty()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def send(page, text):
    box(page).fill(text)
    page.keyboard.press("Enter")


def asked(page, relay):
    """The next request for an answer."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            return relay.streams.get_nowait()
        except queue.Empty:
            page.wait_for_timeout(10)
    raise TimeoutError("the page asked for no answer")


def begin(page, relay, text, opening=""):
    """Sends a message, and returns its stream once the page shows the opening of the answer."""
    send(page, text)
    stream = asked(page, relay)
    stream.say(opening)
    expect(page.locator(".assistant[aria-busy=true] .answer")).to_have_text(opening)
    return stream


def finish(page, stream, text):
    expect(page.locator(".assistant[aria-busy=true]")).to_have_count(1)
    stream.end(text)
    expect(page.locator(".assistant[aria-busy=true]")).to_have_count(0)
    return stream


def exchange(page, relay, text, answer):
    """Sends a message, has it answered, and returns the stream."""
    send(page, text)
    return finish(page, asked(page, relay), answer)


def ask(page, text):
    """Sends a message to a real model, and returns its answer once that has ended."""
    count = page.locator(".assistant").count()
    send(page, text)
    expect(page.locator(".assistant[aria-busy=false]")).to_have_count(count + 1)
    return page.locator(".answer").last


def expect_turns(page, *texts):
    expect(page.locator(".bubble, .answer")).to_have_text(list(texts))


def expect_titles(page, *titles):
    expect(page.locator("#conversations .title span")).to_have_text(list(titles))


def act_on(page, verb, title):
    """Presses one of the buttons that a conversation's row shows under the pointer."""
    page.locator("#conversations li", has_text=title).hover()
    button(page, f"{verb} {title}").click()


def configure(page, settings):
    button(page, "Settings").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    button(page, "Done").click()
    expect(page.locator("#settings")).to_be_hidden()


def file(name, content, kind="text/plain"):
    return {"name": name, "mimeType": kind, "buffer": content if isinstance(content, bytes) else content.encode()}


def choose(page, opener, files):
    with page.expect_file_chooser() as chooser:
        button(page, opener).click()
    chooser.value.set_files(files)


def archive(title, texts):
    """An exported conversation of one branch."""
    blank = {"attachments": [], "reasoning": "", "state": "done", "status": "", "error": "", "tokens": 0}
    turns = [
        blank | {"id": f"t{at}", "parent": f"t{at - 1}" if at else "", "created": at, "role": role, "text": text}
        for at, (text, role) in enumerate(zip(texts, ["user", "assistant"] * len(texts)))
    ]
    conversation = {"id": title, "title": title, "updated": 1, "shown": "", "turns": turns}
    return {"format": "strata.conversations", "version": 1, "conversations": [conversation]}


def import_archive(page, content):
    choose(page, "Import", file("chats.json", json.dumps(content)))
