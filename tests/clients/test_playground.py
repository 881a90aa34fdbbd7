"""The playground in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, url):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    page.goto(url)
    yield page
    page.close()
    assert faults == []


def generate(page, prompt):
    page.fill("#prompt", prompt)
    page.fill("#seed", "1")
    page.fill("#max_tokens", "12")
    page.press("#prompt", "Control+Enter")
    finished(page)


def finished(page):
    expect(page.locator("#command")).to_contain_text("--max-new-tokens 12")
    expect(page.locator("#command")).to_be_visible()
    expect(page.locator("#go")).to_have_text("Generate")


def test_the_sliders_move_the_real_cut(page):
    expect(page.locator("#summary")).to_contain_text("126 tokens stay")
    expect(page.locator("#rows .row").first).to_contain_text("␣getting")
    page.fill("#top_k", "3")
    expect(page.locator("#summary")).to_contain_text("3 tokens stay")
    expect(page.locator("#rows .cut").first).to_contain_text("top-k")
    page.fill("#temperature", "0")
    expect(page.locator("#summary")).to_contain_text("1 token stays")


def test_markup_stays_text_and_the_command_replays_it(page, shell):
    prompt = """<img src=x onerror="throw 1"><b>it's</b> $(echo no) `echo no`\n"""
    generate(page, prompt)
    assert page.locator("main img, main b").count() == 0
    assert page.text_content("#text").startswith(prompt)
    assert shell(page.text_content("#command")) == page.text_content("#text") + "\n"


@pytest.mark.parametrize("position", [0, 2])
def test_the_keyboard_can_continue_from_an_alternative(page, shell, position):
    generate(page, "My favourite city is ")
    before = "My favourite city is " + "".join(page.locator(".token").all_text_contents()[:position])
    # The rows for the bare prompt have the first token's context too, and may still be showing.
    expect(page.locator("#context")).not_to_have_text(before)
    page.locator(".token").first.press("Enter")
    for _ in range(position):
        page.keyboard.press("ArrowRight")
    expect(page.locator("#context")).to_have_text(before)
    alternative = page.locator("#rows .row:not(.current)").first
    word = alternative.locator("span").first.text_content().replace("␣", " ")
    alternative.press("Enter")
    finished(page)
    assert page.text_content("#text").startswith(before.rstrip() + word)
    assert shell(page.text_content("#command")) == page.text_content("#text") + "\n"


def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    page.set_viewport_size({"width": 340, "height": 700})
    generate(page, "x" * 90)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    for scheme, colour in [("light", r"\(24\d"), ("dark", r"\(1\d,")]:
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", re.compile(colour))


def test_a_locked_server_asks_for_its_key(page, locked_url):
    page.goto(locked_url)
    page.fill("#key", "sesame")
    page.press("#key", "Tab")
    expect(page.locator("#summary")).to_contain_text("126 tokens stay")
