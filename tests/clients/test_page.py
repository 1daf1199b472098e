"""The chat page, in headless Chromium."""

import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

PICTURE = Path(__file__).parents[1] / "fixtures/conformance/vision.png"
COMPLETIONS = "**/v1/chat/completions"
PATIENCE_MILLISECONDS = 60_000

expect.set_options(timeout=PATIENCE_MILLISECONDS)


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, server):
    """The open page. A test fails if a script throws, or if anything is requested from elsewhere."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MILLISECONDS)
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(sent.url))
        page.goto(server)
        expect(page.locator("#model")).to_have_text("mini-next")
        yield page
    assert faults == []


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    """Sends a message, and returns its answer once that has ended."""
    count = page.locator(".assistant").count()
    send(page, text)
    expect(page.locator(".assistant[aria-busy=false]")).to_have_count(count + 1)
    return page.locator(".answer").last


def configure(page, settings):
    page.get_by_role("button", name="Settings").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Done").click()


def reply_with(page, text):
    """Stands in for the model, and returns the list that the requests go to."""
    requests = []
    chunk = json.dumps({"choices": [{"delta": {"content": text}}]})

    def answer(route):
        requests.append(route.request.post_data_json)
        route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n")

    page.route(COMPLETIONS, answer)
    return requests


def test_a_conversation_is_answered_kept_and_deleted(page):
    configure(page, {"Temperature": "0"})
    ask(page, "My name is Grace.")
    expect(ask(page, "What is my name?")).to_contain_text("Grace")
    expect(page.locator(".assistant footer").last).to_contain_text("tokens/s")
    reasoning = page.locator("details div").last
    expect(reasoning).to_be_hidden()
    page.locator("summary").last.press("Enter")
    expect(reasoning).to_be_visible()

    page.reload()
    expect(page.locator(".answer").last).to_contain_text("Grace")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    page.get_by_role("button", name="My name is Grace.", exact=True).click()
    expect(page.locator("article")).to_have_count(4)
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#conversations li")).to_have_count(0)


def test_edit_and_retry_replace_the_answer(page):
    configure(page, {"Temperature": "0"})
    ask(page, "What is the capital of France?")
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Edited message").fill("Write hello world in Rust.")
    page.keyboard.press("Enter")
    expect(page.locator(".assistant[aria-busy=false] pre code")).to_contain_text("println!")
    requests = reply_with(page, "Again")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".answer")).to_have_text(["Again"])
    assert requests[0]["messages"] == [{"role": "user", "content": "Write hello world in Rust."}]


def test_escape_stops_an_answer_and_the_chat_goes_on(page):
    page.route(COMPLETIONS, lambda route: None, times=1)
    with page.expect_request(COMPLETIONS):
        send(page, "Tell me a story")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".assistant footer")).to_contain_text("stopped")
    expect(ask(page, "What is 7 + 5?")).to_contain_text("12")


def test_markup_from_the_model_or_the_user_stays_text(page):
    markup = '<img src="/a.png" onerror="document.title=1"><script>document.title=1</script>'
    reply_with(page, f"{markup}\n\n**bold** ![cat](/b.png) [link](javascript:document.title=1) `a<b`")
    answer = ask(page, markup)
    expect(answer).to_contain_text(markup)
    expect(page.locator(".bubble")).to_have_text(markup)
    expect(answer.locator("strong, code")).to_have_text(["bold", "a<b"])
    expect(answer.locator("a[href]")).to_have_text(["cat"])
    expect(page.locator("article img, article script, #conversations img")).to_have_count(0)
    expect(page).to_have_title("Strata")


def test_settings_and_pictures_reach_the_request(page):
    configure(page, {"System prompt": "Be brief.", "Top-k": "5", "Seed": "7"})
    page.reload()
    requests = reply_with(page, "A picture.")
    page.get_by_label("Think first").uncheck()
    page.locator("#files").set_input_files(PICTURE)
    expect(page.locator("#attachments img")).to_be_visible()
    ask(page, "What is this?")
    expect(page.locator(".user img")).to_be_visible()
    [request] = requests
    system, user = request.pop("messages")
    assert request == {"top_k": 5, "seed": 7, "stream": True, "chat_template_kwargs": {"enable_thinking": False}}
    assert system == {"role": "system", "content": "Be brief."}
    assert user["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")


def test_only_what_the_model_can_do_is_offered(page):
    expect(page.get_by_label("Think first")).to_be_visible()
    expect(page.get_by_role("button", name="Add picture")).to_be_hidden()
    seeing = {"model_alias": "seer", "modalities": {"vision": True}, "chat_template": ""}
    page.route("**/props", lambda route: route.fulfill(json=seeing))
    page.reload()
    expect(page.get_by_label("Think first")).to_be_hidden()
    expect(page.get_by_role("button", name="Add picture")).to_be_visible()


def test_finished_paragraphs_stay_selected_while_a_reply_grows(page):
    script = """async () => {
        const message = { text: "First.\\n\\nSec", reasoning: "" };
        const view = (await import("./web/message.js")).assistantView(message);
        document.getElementById("messages").append(view);
        view.update(true);
        getSelection().selectAllChildren(view.querySelector(".answer p"));
        message.text += "ond.";
        view.update(true);
        return getSelection().toString();
    }"""
    assert page.evaluate(script) == "First."
    expect(page.locator(".answer p")).to_have_text(["First.", "Second."])


def test_on_a_touch_screen_enter_starts_a_line(browser, server):
    with browser.new_context(has_touch=True, is_mobile=True) as context:
        page = context.new_page()
        page.goto(server)
        expect(page.locator("#model")).to_have_text("mini-next")
        send(page, "One")
        expect(page.get_by_label("Message", exact=True)).to_have_value("One\n")


def test_a_refusal_is_shown_and_does_not_block_the_conversation(page):
    expect(ask(page, "☃" * 8000)).to_be_empty()
    expect(page.locator(".assistant .error")).to_contain_text("context")
    expect(ask(page, "What is 7 + 5?")).to_contain_text("12")


def test_the_key_is_asked_for(page, start_server):
    page.goto(start_server("--api-key", "sesame").url)
    expect(page.get_by_text("This server needs its API key.")).to_be_visible()
    page.keyboard.type("sesame\n")
    expect(page.locator("#model")).to_have_text("mini-next")
    expect(ask(page, "What is 7 + 5?")).to_contain_text("12")


def test_the_monitor_plots_the_servers_work(page, server):
    page.get_by_role("link", name="Monitor").click()
    expect(page.locator("figure", has_text="Memory by tier")).to_contain_text("MiB RAM")
    page.request.post(f"{server}/v1/chat/completions", data={"messages": [{"role": "user", "content": "Hello!"}]})
    drafts = page.locator("figure", has_text="Draft acceptance")
    expect(drafts.locator("strong")).to_contain_text("%")
    assert drafts.locator("path").get_attribute("d").startswith("M")


def test_a_phone_gets_a_drawer_and_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 340, "height": 640})
    reply_with(page, f"```\n{'wide ' * 80}\n```\n\n{'x' * 300}")
    ask(page, "Hello!")
    assert page.evaluate("[...document.querySelectorAll('html, #scroller')].map(node => node.scrollWidth)") == [340] * 2
    expect(page.locator("#sidebar")).to_be_hidden()
    page.get_by_role("button", name="Chats").click()
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#sidebar")).to_be_hidden()
    expect(page.locator("#welcome")).to_be_visible()


def test_the_theme_follows_the_system_unless_chosen(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Theme").select_option("light")
    assert background() == light
