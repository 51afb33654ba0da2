"""The console, in a real browser against a real server."""

import json
import os

import pytest
from playwright.sync_api import expect

from tenserve.serving.repository.discovery import DEMO
from tests.support.browser import CHROMIUM, button, chromium, curl, enter_key, link
from tests.support.hostile import HTML, hostile_model
from tests.support.oracle import parse
from tests.support.server import PATIENCE, serving

pytestmark = pytest.mark.skipif(
    CHROMIUM is None and "CI" not in os.environ, reason="chromium is not on PATH"
)

CHAIN_LENGTH = 3000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    steps = " ".join(f"[step_{i}] v{i + 1} = Neg(v{i})" for i in range(CHAIN_LENGTH))
    files = {
        "hostile.onnx": hostile_model(),
        "chain.onnx": parse(f"g (int64[n] v0) => (int64[n] v{CHAIN_LENGTH}) {{ {steps} }}"),
        "broken.onnx": b"PK\x03\x04",
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    with serving(DEMO, folder) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, errors):
    """A new tab for each test, since these add routes and listeners to it, or close it."""
    page = browser.new_page()
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: errors.append(message.text))
    yield page
    page.close()


def test_runs_the_demo_finds_a_node_and_shows_the_profile(server, page):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    link(page, "digits").click()
    expect(page.get_by_text("float32[batch, 64]")).to_be_visible()
    expect(page.locator(".verdict[data-safe]")).to_be_visible()

    link(page, "Run").click()
    button(page, "Run").click()
    expect(page.locator(".answer")).to_have_text("7")
    assert json.loads(curl(page))["outputs"]["digit"] == [7]

    button(page, "Profile").click()
    page.locator(".profile").get_by_role("link", name="normalize").click()
    expect(page.locator(".box[aria-current]")).to_contain_text("Softmax")

    page.keyboard.press("/")
    page.keyboard.type("logi")
    expect(page.locator(".node-list a")).to_have_count(1)
    page.keyboard.press("ArrowDown")
    expect(page.locator(".detail h2")).to_have_text("logits")
    expect(page.locator(".box[data-kind=operator]")).to_contain_text(["Gemm", "Softmax"])

    link(page, "Request as output").click()
    button(page, "Run").click()
    # A list waits out the last run's two outputs, where one string would refuse them at once.
    expect(page.locator(".output h3")).to_have_text(["logits[1, 10]"])

    link(page, "Activity").click()
    expect(page.locator(".figure", has_text="Requests").locator("strong")).to_have_text("4")
    expect(page.locator(".current").first).to_have_text("0 requests/s")
    assert all(url.startswith(server.url) for url in urls)


def test_names_and_metadata_stay_text(server, page):
    shown = f"{HTML}[bold]\\u001b[31m\\u009b2J"
    page.goto(f"{server.url}/#model=hostile")
    expect(page.locator(".facts dt").last).to_contain_text(shown)
    link(page, "Run").click()
    page.get_by_label("Trace NaN").check()
    button(page, "Profile").click()
    expect(page.locator(".profile")).to_contain_text(shown)
    page.locator(".notice").get_by_role("link").click()
    expect(page.locator(".detail h2")).to_contain_text(f"node {shown}")
    expect(page.locator(".node-list")).to_contain_text(shown)
    assert page.locator("main img").count() == 0
    assert page.title() == "hostile · tenserve"


def test_a_large_model_is_listed_a_page_at_a_time(server, page):
    page.goto(f"{server.url}/#model=chain&tab=nodes")
    rows = page.locator(".node-list a")
    expect(page.get_by_text("6,001 nodes")).to_be_visible()
    expect(rows).to_have_count(60)
    rows.last.scroll_into_view_if_needed()
    expect(rows).to_have_count(120)
    page.get_by_role("searchbox").fill("step_2999")
    expect(rows).to_have_text(["step_2999Neg"])


def test_the_form_keeps_every_digit_and_explains_mistakes(server, page, errors):
    page.goto(f"{server.url}/#model=chain&tab=run")
    for text, place, expected in [
        (f"[{2**63 - 1}]", ".answer", str(2**63 - 1)),
        ("[1,", "[role=alert]", "“v0” is not valid JSON"),
        ("[[1]]", "[role=alert]", "must have rank 1"),
    ]:
        page.get_by_label("v0").fill(text)
        page.keyboard.press("Control+Enter")
        expect(page.locator(place)).to_contain_text(expected)
    assert "400" in errors.pop()


def test_a_model_that_failed_shows_why(server, page):
    page.goto(server.url)
    page.get_by_role("link", name="broken").click()
    expect(page.locator(".notice")).to_contain_text("zip archive")


@pytest.mark.parametrize("tab", ["overview", "nodes", "run", "activity"])
def test_nothing_overflows_a_phone(server, page, tab):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{server.url}/#model=hostile&tab={tab}")
    page.locator(".verdict, .graph, .field code, .time-chart").first.wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("#models [aria-current]")).to_be_in_viewport(ratio=0.9)


def test_works_under_a_base_path(server, page):
    def proxy(route):
        if "/behind/proxy/" not in route.request.url:
            return route.abort()
        return route.continue_(url=route.request.url.replace("/behind/proxy", ""))

    page.route("**/*", proxy)
    page.goto(f"{server.url}/behind/proxy/#model=digits-rten&tab=run")
    button(page, "Run").click()
    expect(page.locator(".answer")).to_have_text("7")
    expect(page.locator(".curl")).to_contain_text("/behind/proxy/v2/models/digits-rten")


def test_asks_for_a_key(page, errors):
    with serving("--api-key", "sesame", "--admin-key", "royal") as server:
        page.goto(f"{server.url}/#model=digits&tab=run&output=logits")
        enter_key(page, "wrong")
        expect(page.get_by_role("dialog")).to_contain_text("did not accept that key")
        enter_key(page, "sesame")
        button(page, "Run").click()
        button(page, "Enter a key").click()
        enter_key(page, "royal")
        expect(page.locator(".output h3")).to_contain_text("logits")
        assert "royal" not in page.content()
        page.close()
    assert [error.split("status of ")[1][:3] for error in errors] == ["401", "401", "403"]
    errors.clear()
