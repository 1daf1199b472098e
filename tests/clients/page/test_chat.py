"""Asking, stopping and branching."""

from playwright.sync_api import expect

from .kit import ask, asked, begin, box, button, configure, exchange, expect_turns, finish, reload, send, visit


def test_a_real_conversation_is_answered_and_kept(tab, server):
    page = visit(tab, server)
    configure(page, {"Temperature": "0"})
    ask(page, "My name is Grace.")
    expect(ask(page, "What is my name?")).to_contain_text("Grace")
    expect(page.locator(".assistant footer").last).to_contain_text("tokens/s")
    reasoning = page.locator(".thoughts").last
    expect(reasoning).to_be_hidden()
    page.locator(".reasoning summary").last.press("Enter")
    expect(reasoning).to_be_visible()

    reload(page)
    expect(page.locator(".answer").last).to_contain_text("Grace")
    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    button(page, "My name is Grace.").click()
    expect(page.locator("article")).to_have_count(4)


def test_the_context_in_use_is_what_the_server_counts(tab, server):
    page = visit(tab, server)
    expect(page.locator("#context")).to_be_hidden()
    configure(page, {"Temperature": "0"})
    ask(page, "What is 7 + 5?")
    request = {"messages": [{"role": "user", "content": "What is 7 + 5?"}], "temperature": 0}
    used = page.request.post(f"{server}/v1/chat/completions", data=request).json()["usage"]["total_tokens"]
    context = page.request.get(f"{server}/props").json()["default_generation_settings"]["n_ctx"]
    expect(page.locator("#context")).to_have_attribute("title", f"{used} of {context:,} tokens of context used")


def test_retry_and_edit_make_branches(page, relay):
    for number in "1234":
        exchange(page, relay, f"Q{number}", f"A{number}")
    whole = ["Q1", "A1", "Q2", "A2", "Q3", "A3", "Q4", "A4"]
    button(page, "Retry").first.click()
    assert finish(page, asked(page, relay), "Again").contents == ["Q1"]
    expect_turns(page, "Q1", "Again")
    expect(page.locator(".branches:visible")).to_have_text("2/2")
    button(page, "Previous branch").click()
    expect_turns(page, *whole)
    expect(button(page, "Next branch")).to_be_focused()

    button(page, "Edit").nth(1).click()
    page.get_by_label("Edited message").fill("Other")
    page.keyboard.press("Enter")
    assert finish(page, asked(page, relay), "Reply").contents == ["Q1", "A1", "Other"]
    reload(page)
    expect_turns(page, "Q1", "A1", "Other", "Reply")
    button(page.locator(".user"), "Previous branch").click()
    reload(page)
    expect_turns(page, *whole)
    assert exchange(page, relay, "Q5", "A5").contents == [*whole, "Q5"]


def test_a_retry_that_fails_leaves_the_answer_and_the_turns_after_it(page, relay):
    exchange(page, relay, "Q1", "A1")
    exchange(page, relay, "Q2", "A2")
    page.route("**/completions", lambda route: route.abort())
    button(page, "Retry").first.click()
    expect(page.locator(".toast")).to_contain_text("cannot be reached")
    expect_turns(page, "Q1", "A1", "Q2", "A2")
    reload(page)
    expect_turns(page, "Q1", "A1", "Q2", "A2")
    expect(page.locator(".branches:visible")).to_have_count(0)


def test_a_question_that_did_not_reach_the_server_goes_with_the_next(page, relay):
    page.route("**/completions", lambda route: route.abort(), times=1)
    send(page, "First")
    expect(page.locator(".assistant .error")).to_contain_text("cannot be reached")
    assert exchange(page, relay, "Second", "Both").contents == ["First\n\nSecond"]


def test_a_broken_answer_keeps_its_words(page, relay):
    begin(page, relay, "Q1", "Half").break_off()
    expect(page.locator(".assistant .error")).to_contain_text("connection broke")
    assert exchange(page, relay, "Q2", "A2").contents == ["Q1", "Half", "Q2"]


def test_a_refused_question_is_marked_and_does_not_block_the_conversation(tab, server):
    page = visit(tab, server)
    configure(page, {"Temperature": "0"})
    expect(ask(page, "☃" * 8000)).to_be_empty()
    expect(page.locator(".assistant .error")).to_contain_text("context")
    expect(page.get_by_text("Left out of later requests")).to_be_visible()
    expect(ask(page, "What is 7 + 5?")).to_contain_text("12")


def test_two_conversations_answer_at_once(page, relay):
    first = begin(page, relay, "One", "a")
    button(page, "New chat").click()
    second = begin(page, relay, "Two", "b")
    running = page.locator("#conversations li:has(.busy:visible)")
    expect(running).to_have_text(["Two", "One"])
    finish(page, second, "b")
    expect(running).to_have_text(["One"])
    button(page, "Retry").click()
    finish(page, asked(page, relay), "c")
    first.end("a")
    expect(running).to_have_count(0)
    button(page, "One").click()
    expect_turns(page, "One", "aa")


def test_only_a_meant_stop_stops(page, relay):
    box(page).fill("Q1")
    button(page, "Send").dblclick(delay=100)
    stream = asked(page, relay)
    button(page, "Edit").click()
    page.keyboard.press("Escape")
    expect(page.get_by_label("Edited message")).to_have_count(0)
    button(page, "Settings").click()
    page.keyboard.press("Escape")
    page.get_by_label("Search conversations").press("Escape")
    send(page, "Too early")
    expect(page.locator(".toast")).to_contain_text("still answering")
    expect(box(page)).to_have_value("Too early")
    stream.say("Going on")
    expect_turns(page, "Q1", "Going on")

    page.keyboard.press("Escape")
    expect(page.locator(".assistant footer")).to_contain_text("stopped")
    begin(page, relay, "Q2")
    button(page, "Stop").click()
    expect(button(page, "Send")).to_be_visible()
    expect(box(page)).to_be_focused()


def test_the_view_follows_an_answer_until_the_user_scrolls_up(page, relay):
    stream = begin(page, relay, "Q")
    stream.say("line\n\n" * 80 + "middle\n\n")
    expect(page.get_by_text("middle")).to_be_in_viewport()
    page.locator("#scroller").hover()
    page.mouse.wheel(0, -10_000)
    expect(page.locator(".bubble")).to_be_in_viewport()
    finish(page, stream, "line\n\n" * 20 + "last")
    expect(page.locator(".bubble")).to_be_in_viewport()
    button(page, "Go to the end").click()
    expect(page.locator(".answer p").last).to_be_in_viewport()


def test_a_phone_gets_a_drawer_and_no_sideways_scrolling(page, relay):
    page.set_viewport_size({"width": 340, "height": 640})
    long_sum = "+".join(["x^2"] * 40)
    stream = begin(page, relay, "Hello!")
    stream.say(f"```\n{'wide ' * 80}\n```\n\n{'x' * 300}\n\n$${long_sum}$$\n\nSo $\\frac{{{long_sum}}}2$.")
    expect(page.locator("math")).to_have_count(2)
    assert page.evaluate("[...document.querySelectorAll('html, #scroller')].map(node => node.scrollWidth)") == [340] * 2
    expect(page.locator("#sidebar")).to_be_hidden()
    button(page, "Chats").click()
    page.keyboard.press("Escape")
    expect(page.locator("#sidebar")).to_be_hidden()
    expect(button(page, "Chats")).to_be_focused()
    expect(button(page, "Stop")).to_be_visible()
    button(page, "Chats").click()
    button(page, "New chat").click()
    expect(page.locator("#sidebar")).to_be_hidden()
    expect(page.locator("#welcome")).to_be_visible()


def test_the_effort_can_be_read_on_a_narrow_phone(page, relay):
    page.set_viewport_size({"width": 320, "height": 640})
    relay.props = {"reasoning_efforts": ["medium"], "modalities": {"vision": True}}
    page.get_by_label("Effort").select_option("Medium")
    assert page.get_by_label("Effort").bounding_box()["width"] >= 64
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)


def test_the_welcome_never_lies_over_the_message_box(page):
    page.set_viewport_size({"width": 640, "height": 320})
    box(page).fill("line\n" * 20)
    top = page.locator("#composer").bounding_box()["y"]
    expect(page.locator("#scroller #welcome")).to_contain_text("Ask anything")
    scroller = page.locator("#scroller").bounding_box()
    assert scroller["y"] + scroller["height"] <= top
    expect(page.locator("#welcome")).to_have_css("position", "static")


def test_on_a_touch_screen_enter_starts_a_line(new_context, server):
    page = visit(new_context(has_touch=True, is_mobile=True).new_page(), server)
    send(page, "One")
    expect(box(page)).to_have_value("One\n")
