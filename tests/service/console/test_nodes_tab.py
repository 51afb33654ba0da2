"""The node browser: the address names what is shown, and the list shows it."""

from playwright.sync_api import expect

from tests.support.browser import address, button, link


def layer(number):
    return f"/encoder/layer.{number}/intermediate/dense/Softmax"


def expect_shown(page, name, node_id):
    expect(page.locator(".detail h2")).to_have_text(name)
    row = page.locator(".node[aria-current]")
    expect(row.locator(".wrapping")).to_have_text(name)
    expect(row).to_be_in_viewport(ratio=0.9)
    assert address(page)["node"] == str(node_id)


def test_a_node_outlasts_a_change_of_tab_and_back_returns_to_the_one_before(server, page):
    page.goto(f"{server.url}/#model=deep&tab=nodes")
    expect_shown(page, layer(0), 1)
    page.locator(".node", has_text=layer(3)).click()
    expect_shown(page, layer(3), 7)
    link(page, "Overview").click()
    link(page, "Nodes").click()
    expect_shown(page, layer(3), 7)
    for _ in range(3):
        page.go_back()
    expect_shown(page, layer(0), 1)


def test_a_shared_link_opens_the_list_at_its_node_and_scrolls_both_ways(server, page):
    page.goto(f"{server.url}/#model=deep&tab=nodes&op=Softmax&node=301")
    expect_shown(page, layer(150), 301)
    expect(page.get_by_label("Operator", exact=True).first).to_have_value("Softmax")
    rows = page.locator(".node-list .wrapping")
    for edge, arrival in [(rows.first, 60), (rows.first, 0), (rows.last, 199)]:
        edge.scroll_into_view_if_needed()
        expect(rows.get_by_text(layer(arrival))).to_be_attached()
    expect(rows).to_have_text([layer(number) for number in range(200)])


def test_enter_picks_the_first_match_of_what_was_just_typed(server, page):
    page.goto(f"{server.url}/#model=deep&tab=nodes")
    expect_shown(page, layer(0), 1)
    page.keyboard.type("/layer.17\n")
    expect_shown(page, layer(17), 35)
    expect(page.locator(".node[aria-current]")).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect_shown(page, layer(170), 341)


def test_a_search_finds_operators_by_type(server, page):
    page.goto(f"{server.url}/#model=branches&tab=nodes")
    page.get_by_role("searchbox").fill("rel")
    expect(page.locator(".node-list a")).to_have_text(["firstRelu"])
    page.get_by_role("searchbox").fill("no such thing")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    expect(page.locator(".detail")).to_be_empty()


def test_filters_outlast_a_neighbour_another_model_and_a_reload(server, page):
    page.goto(f"{server.url}/#model=deep&tab=nodes")
    page.get_by_role("searchbox").fill("layer.12")
    page.get_by_role("radio", name="Operators").check()
    expect_shown(page, layer(12), 25)
    page.locator(".box", has_text="v13").click()
    expect_shown(page, "v13", 26)
    link(page, "branches").click()
    expect(page.get_by_role("searchbox")).to_have_value("")
    for step in (link(page, "deep").click, page.reload):
        step()
        expect(page.get_by_role("searchbox")).to_have_value("layer.12")
        expect(page.get_by_role("radio", name="Operators")).to_be_checked()
        expect(page.locator(".node-list a")).to_have_count(11)
        expect_shown(page, "v13", 26)


def test_an_if_leads_into_its_branches_and_out_again(server, page):
    page.goto(f"{server.url}/#model=branches&tab=nodes&op=If")
    link(page, "else_branch").click()
    expect(page.locator(".node-list .wrapping")).to_have_text(["flip", "c", "grow", "d"])
    expect(page.locator(".detail h2")).to_have_text("flip")
    button(page, "Leave").click()
    expect(page.locator(".node-list")).to_contain_text("wave")
    link(page.locator(".detail"), "choose").click()
    expect(page.locator(".detail h2")).to_have_text("choose")


def test_a_node_and_its_step_in_the_profile_say_why_no_kernel_ran(server, page):
    (node,) = server.http.get("/v2/models/branches/nodes?op=Relu").json()["nodes"]
    page.goto(f"{server.url}/#model=branches&tab=run")
    button(page, "Profile").click()
    step = page.locator(".profile").get_by_role("link", name="first")
    expect(step).to_contain_text(f"no kernel: {node['no_kernel_reason']}")
    step.click()
    expect(page.locator(".facts")).to_contain_text(f"None: {node['no_kernel_reason']}")
