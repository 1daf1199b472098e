"""The page's speed, as in docs/performance.md: `cargo xtask clients -- -s -o python_files=bench.py`.

Each benchmark checks what the page shows before it reports. CPU time is that of the page's main thread.
"""

import statistics
import threading
import time

import pytest
from playwright.sync_api import expect

from .kit import archive, begin, button, import_archive, reload

TURNS = 500
TOKENS = 20_000
TOKENS_PER_SECOND = 600
CHARACTERS_PER_TOKEN = 4
RUNS = 5

PROSE = "The sum of the first $n$ squares grows as **the cube** of `n`, and induction shows it in a few lines. "
CODE = "fn total(n: u64) -> u64 {\n    (1..=n).map(|k| k * k).sum() // Exact below two million.\n}\n"
SECTION = (
    f"## A step\n\n{PROSE * 4}\n\n$$\\sum_{{k=1}}^n k^2 = \\frac{{n(n+1)(2n+1)}}{{6}}$$\n\n"
    f"- {PROSE}\n- {PROSE}\n\n```rust\n{CODE * 3}```\n\n| n | Sum |\n|--:|--:|\n| 3 | 14 |\n\n"
)
ANSWERS = {
    "mixed": ("", SECTION),
    "one code block": ("```rust\n", CODE),
    "one list": ("", f"- {PROSE}\n"),
    "one paragraph": ("", PROSE),
}

# Each gives the time at which the frame that it waits for has been drawn.
PAINTED = "await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"
OPEN = f"""async (turns) => {{
    const start = performance.now();
    document.querySelector("#conversations .title").click();
    const until = async (selector) => {{
        do {PAINTED}; while (!document.querySelector(selector));
        return performance.now() - start;
    }};
    return [await until("article:last-child:has(math):has(.hljs-keyword)"), await until(`article:nth-child(${{turns}})`)];
}}"""
WATCH = f"""() => {{
    const answer = document.querySelector(".answer");
    window.ended = new Promise((resolve) => {{
        new MutationObserver(async () => {{
            if (answer.parentNode.ariaBusy === "true") return;
            {PAINTED};
            resolve(Date.now());
        }}).observe(answer.parentNode, {{ attributes: true }});
    }});
}}"""


def cpu_clock(page):
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def seconds():
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")

    return seconds


def test_opening_a_long_conversation(page):
    import_archive(page, archive("Long", ["How does the sum grow?", SECTION] * (TURNS // 2)))
    expect(page.locator(".toast")).to_contain_text("Imported")
    runs = []
    for _ in range(RUNS):
        button(page, "New chat").click()
        reload(page)
        cpu = cpu_clock(page)
        before = cpu()
        runs.append([*page.evaluate(OPEN, TURNS), 1000 * (cpu() - before)])
        assert page.locator("math mfrac").count() == page.locator("pre:has(.hljs-keyword)").count() == TURNS // 2
        expect(page.locator("article").last.locator("footer")).to_be_in_viewport()
    end, whole, spent = map(statistics.median, zip(*runs))
    print(f"\n{TURNS} turns: the end shows after {end:.0f} ms and all after {whole:.0f} ms, with {spent:.0f} ms of CPU")


@pytest.mark.parametrize("kind", ANSWERS)
def test_streaming_a_long_answer(page, relay, kind):
    opening, piece = ANSWERS[kind]
    pieces = TOKENS * CHARACTERS_PER_TOKEN // len(piece) + 1
    text = opening + piece * pieces + "Finis"
    stream = begin(page, relay, "Go on and on.")
    page.evaluate(WATCH)
    cpu = cpu_clock(page)
    before, times = cpu(), [time.time()]

    def write():
        for count, at in enumerate(range(0, len(text), CHARACTERS_PER_TOKEN)):
            time.sleep(max(0, times[0] + count / TOKENS_PER_SECOND - time.time()))
            stream.say(text[at : at + CHARACTERS_PER_TOKEN])
        times.append(time.time())
        stream.end()

    threading.Thread(target=write).start()
    lag = page.evaluate("window.ended") - 1000 * times[1]
    spent, seconds = cpu() - before, times[1] - times[0]
    shown = page.locator(".answer").text_content()
    assert shown.endswith("Finis")
    assert all(shown.count(words) == text.count(words) for words in ["induction shows", "two million"])
    rate = len(text) / CHARACTERS_PER_TOKEN / seconds
    print(f"\n{kind}, {rate:.0f} tokens/s: {lag:.0f} ms behind at the end, with {spent / seconds:.0%} of a core")
