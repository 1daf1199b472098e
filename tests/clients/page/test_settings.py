"""The settings, and what the page learns from the server."""

from playwright.sync_api import expect

from .kit import ask, button, configure, exchange, reload, visit


def test_settings_outlast_a_reload_and_reach_the_request(page, relay):
    configure(page, {"System prompt": "Be brief.", "Top-k": "5", "Seed": "7"})
    page.get_by_label("Think first").uncheck()
    reload(page)
    expect(page.get_by_label("Think first")).not_to_be_checked()
    assert exchange(page, relay, "Q", "A").request == {
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}],
        "chat_template_kwargs": {"enable_thinking": False},
        "top_k": 5,
        "seed": 7,
        "stream": True,
    }


def test_the_server_decides_on_thinking_until_the_switch_is_touched(tab, start_server):
    page = visit(tab, start_server("--no-think", "--temperature", "0").url)
    expect(ask(page, "What is 7 + 5?")).to_contain_text("12")
    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_label("Think first").uncheck()
    page.get_by_label("Think first").check()
    ask(page, "What is 2 + 2?")
    expect(page.locator(".reasoning").last).to_be_visible()


def test_the_untouched_switch_shows_the_servers_choice(page, relay):
    expect(page.get_by_label("Think first")).to_be_checked()
    relay.props = {"default_generation_settings": {"enable_thinking": False}}
    expect(page.get_by_label("Think first")).not_to_be_checked()
    assert "chat_template_kwargs" not in exchange(page, relay, "Q", "A").request


def test_an_invalid_setting_is_refused_in_the_dialog(page, relay):
    button(page, "Settings").click()
    for label, wrong, right in [("Top-k", "1.5", "2"), ("Presence penalty", "3", "")]:
        page.get_by_label(label).press_sequentially(wrong)
        for key in ["Escape", "Escape", "Enter"]:
            page.keyboard.press(key)
            expect(page.get_by_label(label)).to_be_focused()
        page.get_by_label(label).fill(right)
    page.keyboard.press("Escape")
    expect(page.locator("#settings")).to_be_hidden()
    request = exchange(page, relay, "Q", "A").request
    assert (request["top_k"], request.get("presence_penalty")) == (2, None)


def test_the_models_efforts_are_offered(page, relay):
    effort = page.get_by_label("Effort")
    relay.props = {"reasoning_efforts": ["low", "medium", "xhigh"]}
    expect(effort.locator("option")).to_have_text(["Default", "Low", "Medium", "Extra high"])
    effort.select_option("Low")
    reload(page)
    assert exchange(page, relay, "Q", "A").request["reasoning_effort"] == "low"
    page.get_by_label("Think first").uncheck()
    assert "reasoning_effort" not in exchange(page, relay, "Q", "A").request
    page.get_by_label("Think first").check()
    relay.props = {"reasoning_efforts": [], "chat_template": ""}
    expect(page.get_by_label("Think first")).to_be_hidden()
    expect(effort).to_be_hidden()
    assert "reasoning_effort" not in exchange(page, relay, "Q", "A").request


def test_a_wrong_key_is_called_wrong(tab, start_server):
    refusals = []
    tab.on("response", lambda response: response.status == 401 and refusals.append(response.url))
    tab.goto(start_server("--api-key", "sesame").url)
    problem = tab.locator("#settings").get_by_role("alert")
    expect(problem).to_have_text("This server needs its API key.")
    # Each refusal is a line in the server's log, so the page waits for the user.
    tab.wait_for_timeout(2500)
    assert len(refusals) == 1
    tab.keyboard.type("barley\n")
    expect(problem).to_have_text("The API key is wrong.")
    tab.keyboard.type("sesame\n")
    expect(tab.locator("#settings")).to_be_hidden()
    expect(tab.get_by_role("alert")).to_have_count(0)
    expect(ask(tab, "What is 7 + 5?")).to_contain_text("12")


def test_the_page_follows_a_restart_with_another_model(tab, start_server, seeing_model):
    first = start_server()
    page = visit(tab, first.url)
    expect(page.locator("#model")).to_have_text("mini-next")
    expect(button(page, "Add picture")).to_be_hidden()
    first.process.kill()
    first.process.wait()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    second = start_server(model=seeing_model, port=first.url.rpartition(":")[2])
    expect(page.locator("#model")).to_have_text(page.request.get(f"{second.url}/props").json()["model_alias"])
    expect(button(page, "Add picture")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_the_theme_follows_the_system_unless_chosen(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    button(page, "Settings").click()
    page.get_by_label("Theme").select_option("light")
    assert background() == light
