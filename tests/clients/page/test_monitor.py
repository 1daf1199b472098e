"""The Monitor's figures."""

import re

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


def scrape(page, server, figures):
    """The server's own metrics, with other values for some."""
    text = page.request.get(f"{server}/metrics").text()
    for name, value in figures.items():
        text, count = re.subn(rf"^({name}\S*) \S+$", rf"\g<1> {value}", text, flags=re.MULTILINE)
        assert count == 1, name
    return text


def test_the_figures_of_a_gpu_with_an_expert_cache(tab, server, relay):
    def gpu(generated, hits, queries):
        memory = {"strata:gpu_bytes": 11.6 * 2**30, "strata:ram_bytes": 35 * 2**30, "strata:disk_bytes": 512 * 2**20}
        experts = {"strata:expert_cache_hits_total": hits, "strata:expert_cache_queries_total": queries}
        return scrape(tab, server, memory | experts | {"vllm:generation_tokens_total": generated})

    relay.metrics = gpu(100, 1000, 5000)
    tab.clock.install()
    page = visit(tab, f"{relay.url}/#monitor")
    expect(chart(page, "Memory by tier").locator("figcaption span")).to_have_text(
        ["11.6 GiB GPU", "35.0 GiB RAM", "512 MiB disk"]
    )
    experts = chart(page, "Cache hits").locator("figcaption span").last
    expect(experts).to_have_text("– experts")
    relay.metrics = gpu(100, 1810, 6000)
    expect(experts).to_have_text("81% experts")

    # Tokens that were made while the tab slept are no speed of the moment when it wakes.
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 2)
    with page.expect_response("**/metrics"):
        page.clock.set_system_time(page.evaluate("Date.now()") / 1000 + 600)
        relay.metrics = gpu(9000, 9000, 9000)
        page.clock.resume()
    expect(experts).to_have_text("– experts")
    expect(chart(page, "Speed").locator("figcaption")).to_have_text("0 generated")
    expect(chart(page, "Speed").locator("h2")).to_contain_text("peak 0")
