"""The console while models, keys and the server itself change under an open page."""

import re
import shutil
import signal

import pytest
from playwright.sync_api import expect

from tests.support.browser import address, button, enter_key, forgive, link
from tests.support.oracle import parse
from tests.support.server import serving, wait_until

OLD = parse("g (float[n] x) => (y) { [flip] a = Neg(x) [kept] y = Relu(a) }")
NEW = parse("g (float[n] x) => (y) { [wave] a = Sin(x) [grow] b = Exp(a) [kept] y = Relu(b) }")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changing")
    for name in ("replaced", "raced", "broken", "versioned", "busy"):
        put(folder, name, 1, OLD)
    return folder


@pytest.fixture(scope="module")
def changing(folder):
    with serving(folder) as server:
        yield server


def put(folder, name, version, data):
    path = folder / name / str(version) / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".new").write_bytes(data)
    path.with_suffix(".new").replace(path)


def load(server, name):
    return server.http.post(f"/v2/repository/models/{name}/load").status_code


def test_a_replaced_model_takes_over_the_page_and_keeps_the_chosen_node(changing, folder, page):
    page.goto(f"{changing.url}/#model=replaced&tab=run")
    page.get_by_label("float32[n]").fill("[-2]")
    button(page, "Run").click()
    expect(page.locator(".answer")).to_have_text("2")
    link(page, "Nodes").click()
    page.locator(".node", has_text="kept").click()
    expect(page.locator(".detail h2")).to_have_text("kept")

    put(folder, "replaced", 1, NEW)
    assert load(changing, "replaced") == 200
    expect(page.locator(".heading")).to_contain_text("loaded again")
    expect(page.locator(".node-list")).to_contain_text("wave")
    expect(page.locator(".detail h2")).to_have_text("kept")
    assert address(page)["node"] == "5"
    link(page, "Run").click()
    expect(page.get_by_label("float32[n]")).to_have_value("[-2]")
    expect(page.locator(".answer")).to_have_count(0)


def test_a_click_on_the_old_list_never_opens_a_node_of_the_new_model(changing, folder, page):
    page.goto(f"{changing.url}/#model=raced&tab=nodes")
    expect(page.locator(".detail h2")).to_have_text("flip")
    put(folder, "raced", 1, NEW)
    # The load blocks the page's thread, so no poll can come between it and the click.
    page.evaluate("""() => {
        window.seen = new Set();
        new MutationObserver(() => seen.add(document.querySelector(".detail h2")?.textContent))
            .observe(document.body, { childList: true, subtree: true });
        const load = new XMLHttpRequest();
        load.open("POST", "v2/repository/models/raced/load", false);
        load.send();
        document.querySelector(".node[data-id='3']").click();
    }""")
    expect(page.locator(".node-list")).to_contain_text("wave")
    expect(page.locator(".detail h2")).to_have_text("kept")
    assert "grow" not in page.evaluate("[...seen]")


def test_a_broken_file_marks_the_model_that_still_serves(changing, folder, page):
    page.goto(f"{changing.url}/#model=broken")
    dot = page.locator("#models [aria-current] .dot")
    expect(dot).to_have_attribute("data-tone", "good")
    put(folder, "broken", 1, b"PK\x03\x04")
    assert load(changing, "broken") == 400
    expect(dot).to_have_attribute("data-tone", "warn")
    expect(page.locator(".heading")).to_contain_text(re.compile("still serving.*zip archive"))
    put(folder, "broken", 1, OLD)
    assert load(changing, "broken") == 200
    expect(dot).to_have_attribute("data-tone", "good")
    expect(page.locator(".heading")).not_to_contain_text("still serving")


def test_a_link_leads_to_the_version_that_answers(changing, folder, page):
    title = page.locator(".title")
    page.goto(f"{changing.url}/#model=versioned")
    expect(title).to_contain_text("version 1")
    put(folder, "versioned", 2, NEW)
    assert load(changing, "versioned") == 200
    expect(title).to_contain_text("version 2")
    page.reload()
    expect(title).to_contain_text("version 2")

    link(page, "versioned v1").click()
    expect(title).to_contain_text("version 1")
    shutil.rmtree(folder / "versioned/1")
    assert load(changing, "versioned") == 200
    expect(title).to_contain_text("version 2")
    expect(page.locator(".heading")).to_contain_text("no version 1")
    assert "version" not in address(page)


def test_activity_leaves_a_gap_for_what_it_did_not_see_and_shows_failures(changing, page):
    def send(inputs):
        for _ in range(3):
            changing.http.post("/v2/models/busy/predict", json={"inputs": inputs})

    page.goto(f"{changing.url}/#model=busy&tab=activity")
    current, figures = page.locator(".current").first, page.locator(".figure strong")
    expect(current).to_have_text("0 requests/s")
    link(page, "Overview").click()
    expect(page.get_by_text("float32[n]").first).to_be_visible()
    send({"x": [1]})
    link(page, "Activity").click()
    expect(figures.first).to_have_text("3")
    expect(current).to_have_text("0 requests/s")
    assert page.locator("rect.column").count() == 0

    def shows_failures():
        send({"wrong": [1]})
        page.wait_for_timeout(300)
        return page.locator("rect.failed").count()

    wait_until(shows_failures)
    expect(page.locator(".charts")).to_contain_text("no request succeeded")
    expect(page.locator(".charts")).not_to_contain_text("waiting for requests")


def test_a_paused_server_gets_a_notice_and_no_live_figures(changing, page):
    page.goto(f"{changing.url}/#model=replaced&tab=activity")
    current = page.locator(".current").first
    expect(current).to_have_text("0 requests/s")
    changing.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#connection")).to_contain_text("not answering")
        expect(current).to_have_text("no data")
        expect(page.locator(".state")).to_be_hidden()
    finally:
        changing.process.send_signal(signal.SIGCONT)
    expect(page.locator("#connection")).to_be_empty()
    expect(current).to_have_text("0 requests/s")


def test_recovers_from_a_restart_and_from_wrong_keys(tmp_path, page, errors):
    put(tmp_path, "m", 1, OLD)
    with serving(tmp_path) as first:
        page.goto(f"{first.url}/#model=m&tab=run")
        page.get_by_label("float32[n]").fill("[-7]")
    expect(page.locator("#connection")).to_contain_text("cannot be reached")
    button(page, "Run").click()
    expect(page.locator(".results")).to_contain_text("No answer came")
    link(page, "Nodes").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")

    port = first.url.rpartition(":")[2]
    with serving(tmp_path, "--port", port, "--api-key", "sesame"):
        enter_key(page, "wrong")
        expect(page.get_by_role("dialog")).to_contain_text("did not accept")
        button(page, "Cancel").click()
        button(page.locator("#connection"), "Enter a key").click()
        enter_key(page, "sesame")
        expect(page.locator(".detail h2")).to_have_text("flip")
        expect(page.locator("[role=alert], .banner")).to_have_count(0)

        button(page, "Key").click()
        enter_key(page, "sesmae")
        expect(page.get_by_role("dialog")).to_contain_text("did not accept")
        button(page, "Cancel").click()
        link(page, "Run").click()
        button(page, "Run").click()
        expect(page.locator(".answer")).to_have_text("7")
        page.goto("about:blank")
    forgive(errors, "401", "503", "ERR_CONNECTION", "ERR_EMPTY_RESPONSE", "ERR_CONTENT_LENGTH")
