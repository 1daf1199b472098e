"""Attached text files and pictures."""

import base64
import random
import struct
import zlib

from playwright.sync_api import expect

from .kit import PICTURE, ask, asked, button, choose, configure, exchange, file, finish, reload, visit

SIZES = """(urls) => Promise.all(urls.map(async (src) => {
    const image = Object.assign(new Image(), { src });
    await image.decode();
    return [image.naturalWidth, image.naturalHeight];
}))"""


def photo(width, height):
    """A PNG of noise, which takes three bytes a pixel."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    chance = random.Random(1)
    rows = b"".join(b"\0" + chance.randbytes(3 * width) for _ in range(height))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    content = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows, 0)) + chunk(b"IEND", b"")
    return file("photo.png", content, "image/png")


def pictures_in(request):
    parts = [
        part for message in request["messages"] if isinstance(message["content"], list) for part in message["content"]
    ]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def with_sight(tab, relay):
    relay.props = {"modalities": {"vision": True}}
    return visit(tab, relay.url)


def test_text_files_are_quoted_however_they_were_saved(page, relay):
    text = "naïve\n```\n"
    windows = text.replace("\n", "\r\n")
    saved = [text.encode(), windows.encode("utf-8-sig"), windows.encode("utf-16")]
    choose(page, "Add text file", [file("a.md", content, "") for content in saved])
    assert exchange(page, relay, "Read", "Done").contents == ["a.md:\n````\nnaïve\n```\n````\n\n" * 3 + "Read"]
    reload(page)
    expect(page.locator(".user .file")).to_have_count(3)


def test_a_file_can_be_dropped_anywhere(page):
    files = page.evaluate_handle(
        "() => { const d = new DataTransfer(); d.items.add(new File(['a'], 'a.txt')); return d }"
    )
    for count, place in enumerate(["#sidebar", "#model", "#scroller", "#prompt"], 1):
        page.dispatch_event(place, "drop", {"dataTransfer": files})
        expect(page.locator("#composer .file")).to_have_count(count)


def test_files_that_the_model_cannot_read_are_refused_with_the_cause(page):
    for refused, cause in [
        (file("a.pdf", b"%PDF\0\xff"), "a.pdf was not attached. It is not plain text."),
        (file("latin.txt", "naïve".encode("latin-1")), "UTF-8"),
        (file("huge.txt", "a" * (5 << 20)), "over 4 MiB"),
        (PICTURE, "does not see"),
    ]:
        choose(page, "Add text file", refused)
        expect(page.locator(".toast").last).to_contain_text(cause)
    expect(page.locator("#composer .attachments")).to_be_empty()


def test_a_picture_reaches_the_model(tab, start_server, seeing_model):
    server = start_server(model=seeing_model).url
    page = visit(tab, server)
    configure(page, {"Most tokens": "1"})
    choose(page, "Add picture", PICTURE)
    ask(page, "What?")
    expect(page.locator(".assistant footer")).to_contain_text("1 tokens")

    # The prefix cache knows a picture by its content, so a full hit shows that the model saw this one.
    url = "data:image/png;base64," + base64.b64encode(PICTURE.read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    usage = page.request.post(f"{server}/v1/chat/completions", data=request).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1 > 7 * 10


def test_large_photos_are_shrunk_to_what_the_model_takes(tab, relay):
    page = with_sight(tab, relay)
    large = photo(2048, 1408)
    assert len(large["buffer"]) > 8_500_000
    for _ in range(3):
        choose(page, "Add picture", large)
        urls = pictures_in(exchange(page, relay, "And this?", "Noise").request)
    assert page.evaluate(SIZES, urls) == [[1746, 1200]] * 3
    assert sum(map(len, urls)) < 12 << 20


def test_many_pictures_fit_in_one_request(tab, relay):
    page = with_sight(tab, relay)
    choose(page, "Add picture", [photo(1000, 1000)] * 9)
    urls = pictures_in(exchange(page, relay, "These?", "Noise").request)
    assert len(urls) == 9
    assert sum(map(len, urls)) < 24 << 20


def test_an_edit_can_remove_a_picture(tab, relay):
    page = with_sight(tab, relay)
    choose(page, "Add picture", [file("broken.png", "No picture", "image/png"), photo(40, 40)])
    expect(page.locator(".toast")).to_contain_text("cannot read this picture")
    exchange(page, relay, "Look", "Seen")
    button(page, "Edit").click()
    button(page, "Remove photo.png").click()
    button(page, "Resend").click()
    assert finish(page, asked(page, relay), "Nothing").contents == ["Look"]
    expect(page.locator(".user img")).to_have_count(0)
    button(page, "Previous branch").click()
    expect(page.locator(".user img")).to_be_visible()
