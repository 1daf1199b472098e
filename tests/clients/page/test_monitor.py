"""The Monitor's figures."""

import re
from pathlib import Path

from playwright.sync_api import expect

from .kit import ask, configure, visit


def chart(page, title):
    return page.locator("figure", has_text=title)


def test_an_answer_that_has_just_ended_is_in_the_last_minute(tab, start_server):
    with tab.expect_response("**/metrics"):
        page = visit(tab, start_server().url)
    configure(page, {"Temperature": "0"})
    ask(page, "Write hello world in Rust.")
    page.get_by_role("link", name="Monitor").click()
    speed = chart(page, "Speed")
    expect(speed.locator("h2")).to_contain_text(re.compile("peak [1-9]"))
    expect(speed.locator("figcaption")).to_have_text("0 generated")
    expect(chart(page, "Draft acceptance").locator("strong")).to_contain_text("%")
    expect(chart(page, "Memory by tier")).to_contain_text("MiB RAM")


def recorded(number):
    """`/metrics` after a first and a second reply, from the twin on an H100 with `--vram 12GiB`."""
    return Path(__file__).with_name(f"gpu-metrics-{number}.txt").read_text()


def test_the_figures_of_a_gpu_with_an_expert_cache(tab, relay):
    relay.metrics = recorded(1)
    tab.clock.install()
    page = visit(tab, f"{relay.url}/#monitor")
    expect(chart(page, "Memory by tier").locator("figcaption span")).to_have_text(
        ["10.8 GiB GPU", "34.1 GiB RAM", "1.3 GiB disk"]
    )
    experts = chart(page, "Cache hits").locator("figcaption span").last
    expect(experts).to_have_text("– experts")
    # The second reply's tokens are held back for the last step.
    relay.metrics = re.sub(r"(generation_tokens_total{.*}) 512", r"\1 256", recorded(2))
    expect(experts).to_have_text("72% experts")

    # Tokens that were made while the tab slept are no speed of the moment when it wakes.
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 2)
    with page.expect_response("**/metrics"):
        page.clock.set_system_time(page.evaluate("Date.now()") / 1000 + 600)
        relay.metrics = recorded(2)
        page.clock.resume()
    expect(experts).to_have_text("– experts")
    expect(chart(page, "Speed").locator("figcaption")).to_have_text("0 generated")
    expect(chart(page, "Speed").locator("h2")).to_contain_text("peak 0")
