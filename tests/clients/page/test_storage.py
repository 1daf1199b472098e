"""Nothing is lost to another tab, a reload, an upgrade or a browser that will not store."""

import base64
import json
import time

import pytest
from playwright.sync_api import expect

from .kit import (
    PATIENCE_SECONDS,
    PICTURE,
    act_on,
    archive,
    asked,
    begin,
    box,
    button,
    choose,
    configure,
    exchange,
    expect_titles,
    expect_turns,
    file,
    finish,
    import_archive,
    reload,
    visit,
)

DEAF = "BroadcastChannel.prototype.postMessage = () => {}"
"""Keeps tabs from hearing of each other, as when one is frozen."""

WRITE_V1 = """async ([conversations, settings]) => {
    const opening = indexedDB.open("strata.v1");
    opening.onupgradeneeded = () => opening.result.createObjectStore("conversations");
    await new Promise((resolve) => (opening.onsuccess = resolve));
    const transaction = opening.result.transaction("conversations", "readwrite");
    for (const conversation of conversations) transaction.objectStore("conversations").put(conversation, conversation.id);
    await new Promise((resolve) => (transaction.oncomplete = resolve));
    opening.result.close();
    localStorage.setItem("strata.v1.settings", JSON.stringify(settings));
    sessionStorage.setItem("strata.v1.open", conversations[0].id);
}"""

ALL_STORED = """async () => {
    const done = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const all = [{ ...localStorage }, { ...sessionStorage }];
    for (const { name } of await indexedDB.databases()) {
        const database = await done(indexedDB.open(name));
        for (const store of database.objectStoreNames) all.push(await done(database.transaction(store).objectStore(store).getAll()));
        database.close();
    }
    return JSON.stringify(all);
}"""


def second_tab(page, title=None):
    other = visit(page.context.new_page(), page.url)
    if title:
        button(other, title).click()
        expect(other.locator("article").first).to_be_visible()
    return other


def test_two_tabs_add_to_one_conversation(page, relay):
    exchange(page, relay, "Q1", "A1")
    other = second_tab(page, "Q1")
    exchange(page, relay, "Q2", "A2")
    stream = begin(page, relay, "Q3", "A3")
    expect_turns(other, "Q1", "A1", "Q2", "A2", "Q3", "A3")
    button(other, "Stop").click()
    expect(page.locator(".assistant footer").last).to_contain_text("stopped")
    expect(other.locator(".assistant footer").last).to_contain_text("stopped")
    stream.end(" too late")
    exchange(other, relay, "Q4", "A4")
    for tab in (page, other):
        reload(tab)
        expect_turns(tab, "Q1", "A1", "Q2", "A2", "Q3", "A3", "Q4", "A4")


def test_a_tab_that_missed_the_news_overwrites_and_revives_nothing(tab, relay):
    tab.context.add_init_script(DEAF)
    page = visit(tab, relay.url)
    exchange(page, relay, "Q1", "A1")
    other = second_tab(page, "Q1")
    exchange(page, relay, "Q2", "A2")
    act_on(page, "Rename", "Q1")
    page.keyboard.type("Named\n")
    exchange(other, relay, "Q3", "A3")
    reload(page)
    expect_titles(page, "Named")
    expect_turns(page, "Q1", "A1", "Q3", "A3")
    button(page, "Previous branch").click()
    expect_turns(page, "Q1", "A1", "Q2", "A2")

    act_on(page, "Delete", "Named")
    exchange(other, relay, "Q4", "A4")
    reload(other)
    expect_titles(other)


def test_two_tabs_change_different_settings(page, relay):
    other = second_tab(page)
    configure(page, {"Top-k": "5"})
    configure(other, {"Seed": "7"})
    reload(page)
    request = exchange(page, relay, "Q", "A").request
    assert (request["top_k"], request["seed"]) == (5, 7)


@pytest.mark.parametrize("database_answers", [True, False])
def test_a_reload_keeps_what_had_streamed_and_the_draft(page, relay, database_answers):
    stream = begin(page, relay, "Q1", "So")
    box(page).fill("Unsent")
    if not database_answers:
        page.evaluate("() => { IDBObjectStore.prototype.get = () => new Promise(() => {}) }")
    stream.say(" far")
    expect_turns(page, "Q1", "So far")
    reload(page)
    expect_turns(page, "Q1", "So far")
    expect(page.locator(".assistant footer")).to_contain_text("interrupted")
    expect(box(page)).to_have_value("Unsent")
    assert exchange(page, relay, "Q2", "A2").contents == ["Q1", "So far", "Q2"]
    reload(page)
    expect(box(page)).to_have_value("")


def test_drafts_stay_with_their_conversation_and_their_tab(page, relay):
    exchange(page, relay, "Q1", "A1")
    box(page).fill("For the first")
    choose(page, "Add text file", file("notes.txt", "Notes"))
    expect(page.locator("#composer .file")).to_have_count(1)
    button(page, "Edit").click()
    page.get_by_label("Edited message").fill("Half edited")
    button(page, "New chat").click()
    expect(box(page)).to_have_value("")
    expect(page.locator("#composer .file")).to_have_count(0)
    box(page).fill("For a new one")
    other = second_tab(page, "Q1")
    expect(box(other)).to_have_value("For the first")
    box(other).fill("From the other tab")

    reload(page)
    expect(box(page)).to_have_value("For a new one")
    button(page, "Q1").click()
    expect(box(page)).to_have_value("For the first")
    expect(page.locator("#composer .file")).to_contain_text("notes.txt")
    expect(page.get_by_label("Edited message")).to_have_value("Half edited")


def test_sending_does_not_bring_up_another_tabs_draft(page, relay):
    exchange(page, relay, "Q1", "A1")
    other = second_tab(page, "Q1")
    box(page).fill("Q2")
    box(other).fill("Half typed")
    page.wait_for_function("() => Object.values(localStorage).includes('Half typed')")
    button(page, "Send").click()
    finish(page, asked(page, relay), "A2")
    expect(box(page)).to_have_value("")
    other.close()
    expect(box(second_tab(page, "Q1"))).to_have_value("Half typed")


@pytest.mark.parametrize("blocked", [["indexedDB"], ["indexedDB", "localStorage", "sessionStorage"]])
def test_chat_works_with_storage_blocked(tab, relay, blocked):
    refuse = "{ get() { throw new DOMException('Access is denied', 'SecurityError') } }"
    tab.add_init_script(f"for (const name of {blocked}) Object.defineProperty(window, name, {refuse})")
    page = visit(tab, relay.url)
    expect(page.get_by_role("alert")).to_contain_text("nothing is saved")
    configure(page, {"Top-k": "5"})
    exchange(page, relay, "Q1", "A1")
    button(page, "New chat").click()
    button(page, "Q1").click()
    stream = exchange(page, relay, "Q2", "A2")
    assert (stream.contents, stream.request["top_k"]) == (["Q1", "A1", "Q2"], 5)


def test_a_full_disk_is_reported_and_what_it_missed_is_saved_later(page, relay):
    full = "() => { throw new DOMException('The disk is full', 'QuotaExceededError') }"
    page.evaluate(f"() => {{ window.put = IDBObjectStore.prototype.put; IDBObjectStore.prototype.put = {full} }}")
    exchange(page, relay, "Q1", "A1")
    expect(page.get_by_role("alert")).to_contain_text("did not save the latest changes (The disk is full)")
    page.evaluate("() => { IDBObjectStore.prototype.put = window.put }")
    exchange(page, relay, "Q2", "A2")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect_turns(second_tab(page, "Q1"), "Q1", "A1", "Q2", "A2")


def question(text, pictures=()):
    return {"role": "user", "text": text, "pictures": list(pictures)}


def reply(text, **fields):
    return {"role": "assistant", "text": text, "reasoning": "", "status": "stopped"} | fields


def write_v1(tab, relay, conversations, settings):
    tab.goto(f"{relay.url}/health")
    tab.evaluate(WRITE_V1, [conversations, settings])
    return visit(tab, relay.url)


def test_what_the_first_version_stored_opens_whole(tab, relay):
    picture = "data:image/png;base64," + base64.b64encode(PICTURE.read_bytes()).decode()
    messages = [
        question("Look", [picture]),
        reply("A *picture*", reasoning="Hmm", status="3 tokens · 9.0 tokens/s"),
        question("Too long"),
        reply("", status="", error="The context is full"),
        question("And?"),
        reply("Cut"),
    ]
    kept = {"id": "1700000000000-0.25", "updated": 1700000009000, "messages": messages}
    older = {"id": "1600000000000-0.5", "updated": 1600000009000, "messages": [question("", [picture]), reply("Old")]}
    settings = {"key": "", "system": "Be brief.", "temperature": "0.5", "top_k": "", "seed": "7", "theme": "dark"}
    page = write_v1(tab, relay, [kept, older], settings)
    expect_titles(page, "Look", "Picture")
    expect_turns(page, "Look", "A picture", "Too long", "", "And?", "Cut")
    expect(page.locator(".user img")).to_have_attribute("src", picture)
    page.locator(".reasoning summary").first.click()
    for text in ["Hmm", "3 tokens · 9.0 tokens/s", "The context is full", "stopped"]:
        expect(page.locator("#messages")).to_contain_text(text)
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    stream = exchange(page, relay, "More", "Yes")
    parts = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": "Look"}]
    assert stream.contents == ["Be brief.", parts, "A *picture*", "And?", "Cut", "More"]
    assert stream.request["messages"][2]["reasoning_content"] == "Hmm"
    assert (stream.request["temperature"], stream.request["seed"]) == (0.5, 7)

    # Later starts undo no change. What a tab with the old page still writes comes in as a branch.
    configure(page, {"Seed": ""})
    act_on(page, "Delete", "Picture")
    late = kept | {"updated": kept["updated"] + 5000, "messages": [question("Late"), reply("Also kept")]}
    write_v1(tab, relay, [late], settings)
    expect(page.locator(".branches:visible")).to_have_text("1/2")
    expect_titles(page, "Look")
    assert "seed" not in exchange(page, relay, "Last", "One").request
    expect(page.locator("article")).to_have_count(10)
    button(page, "Next branch").click()
    expect_turns(page, "Late", "Also kept")


def test_an_invalid_setting_of_the_first_version_is_shown_before_anything_is_sent(tab, relay):
    conversation = {"id": "1-0.5", "updated": 9, "messages": [question("Q1"), reply("A1")]}
    page = write_v1(tab, relay, [conversation], {"top_k": "1.5"})
    box(page).fill("Q2")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Top-k")).to_be_focused()
    page.get_by_label("Top-k").fill("2")
    button(page, "Done").click()
    button(page, "Send").click()
    assert asked(page, relay).request["top_k"] == 2


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_deleting_can_be_undone_and_erasing_leaves_nothing(tab, relay, is_cut_short):
    conversation = {"id": "1-0.5", "updated": 9, "messages": [question("Secret"), reply("Secret too")]}
    page = write_v1(tab, relay, [conversation], {})
    other = second_tab(page, "Secret")
    act_on(page, "Delete", "Secret")
    expect_titles(other)
    expect_turns(other)
    button(page, "Undo").click()
    expect_turns(page, "Secret", "Secret too")
    box(page).fill("Secret draft")

    act_on(page, "Delete", "Secret")
    reload(page)
    page.get_by_text("Recently deleted").click()
    button(page, "Restore Secret").click()
    act_on(page, "Delete", "Secret")
    page.on("dialog", lambda dialog: dialog.accept())
    if is_cut_short:
        page.evaluate("() => { indexedDB.databases = () => new Promise(() => {}) }")
    button(page, "Erase Secret").click()
    expect(page.locator("#deleted")).to_be_hidden()
    if is_cut_short:
        reload(page)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while "Secret" in page.evaluate(ALL_STORED):
        assert time.monotonic() < deadline


def test_a_deleted_conversation_is_erased_after_a_month(page, relay):
    exchange(page, relay, "Secret", "A")
    act_on(page, "Delete", "Secret")
    now = page.evaluate("Date.now()") / 1000
    for days, is_kept in [(29, True), (31, False)]:
        page.clock.set_fixed_time(now + days * 86400)
        reload(page)
        assert ("Secret" in page.evaluate(ALL_STORED)) == is_kept


def test_conversations_are_renamed_and_searched(page, relay):
    exchange(page, relay, "Fruit", "An Äpfel (a+b)")
    button(page, "Retry").click()
    finish(page, asked(page, relay), "Pears")
    button(page, "New chat").click()
    exchange(page, relay, "Cars", "Wheels")
    act_on(page, "Rename", "Cars")
    page.keyboard.type("<b>Not this")
    page.keyboard.press("Escape")
    act_on(page, "Rename", "Cars")
    page.keyboard.type("<b>Vehicles\n")
    reload(page)
    for query, titles in [("äPFEL (a+", ["Fruit"]), ("wheels vehic", ["<b>Vehicles"]), ("wheels pears", [])]:
        page.get_by_label("Search conversations").fill(query)
        expect_titles(page, *titles)
    page.keyboard.press("Escape")
    expect_titles(page, "<b>Vehicles", "Fruit")


def test_an_export_is_imported_whole_and_only_once(page, relay, new_context):
    choose(page, "Add text file", file("notes.txt", "Notes"))
    exchange(page, relay, "Q1", "First")
    button(page, "Retry").click()
    finish(page, asked(page, relay), "Second")
    with page.expect_download() as download:
        act_on(page, "Export", "Q1")
    assert download.value.suggested_filename == "Q1.json"
    exported = json.loads(download.value.path().read_text())

    elsewhere = visit(new_context().new_page(), relay.url)
    for _ in range(2):
        import_archive(elsewhere, exported)
        expect(elsewhere.locator(".toast")).to_contain_text("Imported 1 conversation")
        reload(elsewhere)
    button(elsewhere, "Q1").click()
    expect_turns(elsewhere, "Q1", "Second")
    expect(elsewhere.locator(".branches:visible")).to_have_text("2/2")
    with elsewhere.expect_download() as download:
        button(elsewhere, "Export all").click()
    assert json.loads(download.value.path().read_text()) == exported


def test_a_damaged_import_is_refused_whole(page):
    def damaged(**fields):
        content = archive("Sound", ["Q", "A"])
        content["conversations"] += archive("Damaged", ["Q", "A"])["conversations"]
        content["conversations"][1]["turns"][0] |= fields
        return json.dumps(content)

    for content, cause in [
        (damaged()[:-9], "not whole JSON"),
        ("[1]", "not exported from this page"),
        (json.dumps(archive("Later", ["Q"]) | {"version": 2}), "version 2"),
        (damaged(text=5), 'Conversation 2, turn 1 needs a string as "text"'),
        (damaged(parent="t1"), "does not come after its parent"),
        (damaged(attachments=[{"kind": "picture", "name": "", "url": "/web/icon.svg"}]), "picture's data"),
    ]:
        choose(page, "Import", file("chats.json", content))
        expect(page.locator(".toast").last).to_contain_text(cause)
    expect_titles(page)


def test_a_long_conversation_opens_whole_at_its_end(page):
    texts = [f"Turn {number}" for number in range(500)]
    import_archive(page, archive("Long", texts))
    button(page, "Long").click()
    expect_turns(page, *texts)
    expect(page.get_by_text("Turn 499")).to_be_in_viewport()
