"""The tensor form and its results."""

import csv
import json
import re

import numpy as np
from playwright.sync_api import expect

from tests.support.browser import button, choose_file, curl, downloaded, forgive, link
from tests.support.hostile import HTML


def open_form(page, server, model, **inputs):
    page.goto(f"{server.url}/#model={model}&tab=run")
    expect(button(page, "Run")).to_be_enabled()
    for name, value in inputs.items():
        box(page, name).fill(value if isinstance(value, str) else json.dumps(value))


def box(page, name):
    return page.get_by_role("textbox", name=re.compile(f"^{name} "))


def size(page, name):
    return page.get_by_role("spinbutton", name=name, exact=True)


def output(page, name):
    return page.locator(".output", has=page.locator("h3").get_by_text(name, exact=True))


def saved_rows(page, name):
    path = downloaded(page, button(output(page, name), "Save CSV"))
    return list(csv.reader(path.read_text("utf-8-sig").splitlines()))


def test_numbers_keep_every_digit(server, page):
    open_form(page, server, "echo", x="[[123456.78]]", ids="[-9007199254740993]")
    button(page, "Run").click()
    expect(page.locator(".answer")).to_have_text(["123456.78", "-9007199254740993"])

    box(page, "x").fill("[[0.00012345678, -0.0, NaN, -Infinity, 3e38]]")
    button(page, "Run").click()
    shown = ["0.00012345678", "-0", "NaN", "-Infinity", "3e+38"]
    expect(output(page, "y").locator(".amount")).to_have_text(shown)


def test_every_value_of_a_table_can_be_read_copied_and_saved(server, page):
    x = np.random.default_rng(0).integers(-999, 999, (20, 70)) / 8
    open_form(page, server, "echo", x=x.tolist(), ids=list(range(100, 120)))
    button(page, "Run").click()
    y = output(page, "y")
    expect(y.locator("td.best")).to_have_text([str(best) for best in x[:12].argmax(1)])
    button(y, "Next rows").click()
    y.get_by_label("First of the columns shown").fill("68")
    page.keyboard.press("Enter")
    last = ["19", str(x[19].argmax()), *(f"{value:.9g}" for value in x[19, 68:])]
    expect(y.locator("tr").last.locator("th, td")).to_have_text(last)

    titles, *rows = saved_rows(page, "y")
    assert titles == ["Row", "Largest at", *map(str, range(70))]
    assert np.array(rows, float).tolist() == np.c_[range(20), x.argmax(1), x].tolist()
    button(y, "Copy").click()
    expect(button(y, "Copied")).to_be_visible()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert [line.split("\t") for line in copied.splitlines()] == [titles, *rows]
    answer = json.loads(downloaded(page, button(page, "Save answer")).read_text())
    assert answer["outputs"]["y"] == x.tolist()


def test_a_long_row_is_read_a_page_at_a_time(server, page):
    open_form(page, server, "echo", x=[[i / 2 for i in range(60)]])
    button(page, "Run").click()
    expect(page.locator(".best")).to_have_text("Largest at 59")
    button(page, "Next values").click()
    expect(page.locator(".values li").last.locator("span")).to_have_text(["59", "29.5"])


def test_each_row_has_its_best_class_and_ids_are_no_bars(server, page):
    open_form(page, server, "classes", x=[[9, 1, 2], [1, 9, 2], [1, 2, 9]])
    button(page, "Run").click()
    expect(page.locator("td.best")).to_have_text(["cat", HTML, "=1+1"])
    expect(output(page, "best").locator("li span:last-child")).to_have_text(["0", "1", "2"])
    assert page.locator(".results .bar, main img").count() == 0
    assert saved_rows(page, "scores")[3] == ["2", "'=1+1", "1", "2", "9"]

    box(page, "x").fill("[[1, 9, 2]]")
    button(page, "Run").click()
    expect(page.locator("p.best")).to_have_text(f"Best class {HTML}")
    expect(page.locator(".results .label")).to_have_text(["cat", HTML, "=1+1"])
    assert page.locator("main img").count() == 0


def test_maps_and_sequences_of_unlike_lengths_are_tables(server, page):
    open_form(page, server, "maps", x=[[0.25, 0.75], [1, 0]], parts=[[1, 2], [3]])
    expect(size(page, "k")).to_have_value("2")
    button(page, "Run").click()
    expect(output(page, "y").locator("td.best")).to_have_text(["yes", "no"])
    assert saved_rows(page, "y")[:2] == [
        ["Row", "Best class", "no", "yes"],
        ["0", "yes", "0.25", "0.75"],
    ]
    assert [row[2:] for row in saved_rows(page, "same")[1:]] == [["1", "2"], ["3"]]


def test_text_stays_text_in_the_page_in_a_shell_and_in_a_spreadsheet(server, page):
    texts = [HTML, "=SUM(A1)", "it's, $(exit 1)", "NaN"]
    open_form(page, server, "words", x=[texts, texts])
    button(page, "Run").click()
    expect(page.locator("tbody tr").first.locator("td")).to_have_text(texts)
    assert page.locator("main img").count() == 0
    assert saved_rows(page, "y")[1] == ["0", HTML, "'=SUM(A1)", *texts[2:]]
    assert json.loads(curl(page))["outputs"]["y"] == [texts, texts]


def test_an_answer_too_large_to_show_can_be_saved_and_still_has_its_reports(server, page):
    open_form(page, server, "huge", size=[800, 1000])
    page.get_by_label("Trace NaN").check()
    button(page, "Profile").click()
    expect(page.locator(".results")).to_contain_text("the answer is too large to show")
    expect(page.locator(".profile")).to_contain_text("spread")
    expect(page.locator(".results")).to_contain_text("No node produced NaN")
    saved = downloaded(page, button(page, "Save answer")).read_bytes()
    assert saved.count(b"0.12345678") == 800_000


def test_a_slow_run_says_so_and_can_be_cancelled(server, page):
    open_form(page, server, "slow", trips=str(10**15))
    button(page, "Run").click()
    expect(page.locator(".progress")).to_be_visible()
    expect(page.locator(".progress")).to_contain_text("Running")
    expect(page.get_by_text("Nothing has run yet")).to_be_hidden()
    button(page, "Cancel").click()
    expect(page.locator(".results")).to_contain_text("Cancelled")
    expect(page.locator(".progress")).to_be_hidden()

    box(page, "trips").fill("1")
    button(page, "Run").click()
    expect(page.locator(".answer")).to_have_text("1")


def test_edits_outlast_a_visit_to_another_model_and_a_reload(server, page):
    open_form(page, server, "echo", x="[[1, 2, unfinished")
    page.get_by_label("Outputs").fill("y")
    page.get_by_label("Trace NaN").check()
    link(page, "classes").click()
    expect(box(page, "x")).to_have_value(re.compile(r"^\[\[0\."))
    for step in (link(page, "echo").click, page.reload):
        step()
        expect(box(page, "x")).to_have_value("[[1, 2, unfinished")
        expect(page.get_by_label("Outputs")).to_have_value("y")
        expect(page.get_by_label("Trace NaN")).to_be_checked()


def test_a_result_is_marked_after_an_edit_and_cleared_by_a_reset(server, page):
    open_form(page, server, "echo")
    example = box(page, "x").input_value()
    button(page, "Run").click()
    expect(output(page, "y")).to_be_visible()
    expect(page.locator(".outdated")).to_be_hidden()
    box(page, "x").fill("[[5]]")
    expect(page.locator(".outdated")).to_be_visible()

    button(page, "Reset to example").click()
    expect(box(page, "x")).to_have_value(example)
    expect(page.locator(".output, .curl")).to_have_count(0)
    expect(page.locator(".outdated")).to_be_hidden()
    page.reload()
    expect(box(page, "x")).to_have_value(example)


def test_open_dimensions_have_controls_that_follow_the_text(server, page, errors):
    open_form(page, server, "echo", ids="[77]")
    size(page, "width").fill("5")
    button(page, "Run").click()
    expect(page.locator(".output h3")).to_have_text(["y[1, 5]", "n[1]"])
    expect(page.locator(".answer")).to_have_text("77")
    size(page, "batch").fill("3")
    page.keyboard.press("Enter")
    expect(page.locator(".output h3")).to_have_text(["y[3, 5]", "n[3]"])

    size(page, "width").fill("999999999")
    page.keyboard.press("Tab")
    expect(page.get_by_role("alert")).to_contain_text("example")
    expect(size(page, "width")).to_have_value("5")
    forgive(errors, "400")

    page.reload()
    expect(size(page, "batch")).to_have_value("3")
    box(page, "x").fill("[[1, 2], [3, 4], [5, 6]]")
    expect(size(page, "width")).to_have_value("2")


def test_the_last_of_several_inputs_is_in_view(server, page):
    page.set_viewport_size({"width": 1280, "height": 900})
    open_form(page, server, "stream")
    expect(size(page, "sound:1")).to_have_value("512")
    expect(box(page, "sr")).to_be_in_viewport(ratio=1)
    expect(button(page, "Run")).to_be_in_viewport(ratio=1)


PREDICT = {"inputs": {"x": [[1.5, float("nan")]], "ids": [2**63 - 1]}, "outputs": ["n"]}
INFER = {
    "inputs": [
        {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1.5, float("nan")]},
        {"name": "ids", "datatype": "INT64", "shape": [1], "data": [2**63 - 1]},
    ],
    "outputs": [{"name": "n"}],
}


def test_a_saved_request_loads(server, page):
    open_form(page, server, "echo")
    for control, contents in [
        ("From file", json.dumps(PREDICT).encode()),
        ("Load request", json.dumps(PREDICT, indent=2).replace("\n", "\r\n").encode("utf-16")),
        ("Load request", json.dumps(INFER).encode("utf-8-sig")),
    ]:
        box(page, "x").fill("")
        page.get_by_label("Outputs").fill("")
        choose_file(page, button(page, control).first, contents)
        expect(box(page, "x")).to_have_value("[[1.5, NaN]]")
        expect(box(page, "ids")).to_have_value(f"[{2**63 - 1}]")
        expect(page.get_by_label("Outputs")).to_have_value("n")

    choose_file(page, button(page, "From file").first, b"[[4]]\n")
    expect(box(page, "x")).to_have_value("[[4]]")
    button(page, "Run").click()
    body = downloaded(page, button(page, "Save body")).read_bytes()
    button(page, "Reset to example").click()
    expect(box(page, "x")).not_to_have_value("[[4]]")
    choose_file(page, button(page, "From file").last, body)
    expect(box(page, "x")).to_have_value("[[4]]")


def test_a_file_that_does_not_fit_is_explained_and_changes_nothing(server, page):
    open_form(page, server, "echo", x="[[8]]")
    for contents, cause in [
        (b'{"inputs": {"x": [[1]], "pixels": [1]}}', "no input “pixels”"),
        (b"a,b\n1,2", "JSON"),
    ]:
        choose_file(page, button(page, "From file").first, contents)
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(box(page, "x")).to_have_value("[[8]]")


def test_a_phone_shows_whole_names_in_the_profile_and_overflows_nowhere(server, page):
    page.set_viewport_size({"width": 360, "height": 740})
    open_form(page, server, "deep", v0=[[1, 2, 3, 4]] * 20)
    button(page, "Profile").click()
    names = page.locator(".profile .wrapping")
    expect(names).to_have_count(10)
    assert len(set(names.all_inner_texts())) == 10
    assert names.evaluate_all("all => all.every((name) => name.scrollWidth <= name.clientWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
