"""The page at /docs, which needs nothing but the server."""

import json

from playwright.sync_api import expect

from tests.support.browser import button, choose_file, curl, forgive, link
from tests.support.hostile import HTML


def open_route(page, path):
    route = page.locator(".operations > details", has=page.get_by_text(path, exact=True))
    route.locator("summary").first.click()
    return route


def parameter(route, name, place):
    return (
        route.locator("label", has_text=f"in the {place}")
        .filter(has=route.page.get_by_text(name, exact=True))
        .locator("input, select, textarea")
    )


def test_the_console_links_to_a_page_with_every_route_and_schema(server, page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(server.url)
    link(page, "API").click()
    page.locator(".operations").first.wait_for()
    routes = page.locator(".operations > details")
    routes.evaluate_all("all => all.forEach((route) => (route.open = true))")
    expect(button(page, "Send")).to_have_count(routes.count())
    paths = server.http.get("/openapi.json").json()["paths"]
    assert set(paths) <= set(page.locator("code").all_text_contents())

    infer = page.locator("#v2_models_name_infer")
    infer.locator("summary", has_text="RequestParameters").click()
    expect(infer).to_contain_text("1 is the most urgent")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    link(page, "Console").click()
    expect(link(page, "digits")).to_be_visible()


def test_the_example_request_works_here_and_with_curl(server, page):
    page.goto(f"{server.url}/docs#v2_models_name_predict")
    button(page, "Send").click()
    expect(page.locator(".results .badge")).to_have_text("200")
    expect(button(page.locator(".results"), "Copy")).to_be_visible()
    assert json.loads(page.locator(".response").text_content()) == json.loads(curl(page))


def test_takes_parameters_and_files_and_shows_refusals(server, page, errors):
    page.goto(f"{server.url}/docs")
    nodes = open_route(page, "/v2/models/{name}/nodes")
    parameter(nodes, "name", "path").fill("branches")
    parameter(nodes, "name", "query").fill("wave")
    parameter(nodes, "version", "path").fill("1")
    button(nodes, "Send").click()
    expect(nodes.locator(".response")).to_contain_text('"op_type": "Sin"')
    expect(nodes.locator(".curl")).to_contain_text("/branches/versions/1/nodes?name=wave")

    predict = open_route(page, "/v2/models/{name}/predict")
    parameter(predict, "name", "path").fill("words")
    button(predict, "Send").click()
    expect(predict.locator(".results .badge")).to_have_text("400")
    forgive(errors, "400")
    choose_file(
        page, button(predict, "From file"), json.dumps({"inputs": {"x": [[HTML]]}}).encode()
    )
    button(predict, "Send").click()
    expect(predict.locator(".response")).to_contain_text(json.dumps(HTML))
    assert page.locator("main img").count() == 0
