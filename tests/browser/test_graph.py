"""The graph explorer: in the page that `to_html` writes, and then with a kernel behind it."""

import math
import re
from itertools import combinations
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from tensorscope.api.graph import explorer_of
from tensorscope.graph.captions import TIMES
from tests.graph import models
from tests.graph.models import HOSTILE

REPEAT = f"6 {TIMES} Block"


class View:
    def __init__(self, page, root):
        self.page, self.root = page, root
        self.tree = root.get_by_role("tree")
        self.boxes = root.get_by_role("treeitem")
        self.selected = root.get_by_role("treeitem", selected=True)
        self.details = root.get_by_role("complementary", name="Details")
        self.crumbs = root.get_by_role("navigation", name="Breadcrumbs").get_by_role("button")
        page.emulate_media(reduced_motion="reduce")
        expect(self.boxes.first).to_be_attached()

    def box(self, title):
        return self.root.get_by_role("treeitem", name=re.compile(f"^{re.escape(title)}(,|$)"))

    def press(self, name):
        self.root.get_by_role("button", name=name, exact=True).click()
        self.settle()

    def keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.settle()

    def find(self, text):
        self.root.get_by_role("combobox", name="Search the graph").fill(text)
        self.keys("Enter")
        expect(self.tree).to_be_focused()
        self.settle()

    def settle(self):
        self.page.evaluate("new Promise(requestAnimationFrame)")
        expect(self.root.locator(".tsg-root")).to_have_attribute("aria-busy", "false")

    def place(self, box):
        """Of the middle of its top edge, and its width."""
        found = box.locator(".tsg-body").last.bounding_box()
        return found["x"] + found["width"] / 2, found["y"], found["width"]

    def save(self):
        with self.page.expect_download() as download:
            self.press("Save as SVG")
        return ElementTree.parse(download.value.path()).getroot()


@pytest.fixture
def show(page, tmp_path):
    def opened(graph, width=1000):
        page.set_viewport_size({"width": width, "height": 700})
        page.goto(graph.to_html(tmp_path / "graph.html").as_uri())
        return View(page, page.locator("main"))

    return opened


def test_it_opens_folded_and_expands_in_place(show):
    view = show(models.healthy().graph)
    expect(view.boxes).to_have_count(8)
    for box in view.boxes.all():
        expect(box).to_be_in_viewport(ratio=1)
    expect(view.root.locator(".tsg-shape", has_text="(2, 5, 3)")).to_have_count(2)
    view.box(REPEAT).locator(".tsg-toggle").click()
    expect(view.boxes).to_have_count(14)
    before = view.place(view.box("blocks.0"))
    view.box("blocks.0").locator(".tsg-toggle").click()
    expect(view.box("blocks.0")).to_have_attribute("aria-expanded", "true")
    assert view.place(view.box("blocks.0"))[:2] == pytest.approx(before[:2], abs=2)
    view.box("mlp").dblclick()
    expect(view.boxes).to_have_count(20)
    view.press("Collapse all")
    expect(view.boxes).to_have_count(8)
    expect(view.selected).to_have_attribute("aria-label", re.compile(REPEAT))


def touches(point, bodies, side):
    return any(x["left"] < point[0] < x["right"] and abs(point[1] - x[side]) < 6 for x in bodies)


def test_no_boxes_overlap_and_every_edge_is_unbroken(show, tmp_path):
    script = """() => [...document.querySelectorAll(".tsg-edge")].map((edge) => {
        const line = edge.firstChild;
        const at = (length) => line.getPointAtLength(length).matrixTransform(line.getScreenCTM());
        const [start, end] = [at(0), at(line.getTotalLength())];
        return [[start.x, start.y], [end.x, end.y], edge.children.length > 1];
    })"""
    graphs = (
        models.healthy(depth=2).graph,
        models.control_flow(tmp_path),
        models.recurrent().graph,
    )
    for graph in graphs:
        view = show(graph)
        for _ in range(4):
            view.press("Expand one level")
        bodies = view.root.locator(".tsg-box:not(.tsg-open) > .tsg-body").evaluate_all(
            "all => all.map((x) => x.getBoundingClientRect()).map((x) => x.toJSON())"
        )
        assert len(bodies) >= len(graph.nodes)
        for a, b in combinations(bodies, 2):
            across = a["right"] <= b["left"] or b["right"] <= a["left"]
            assert across or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]

        edges = view.page.evaluate(script)
        assert len(edges) >= len(bodies)
        for start, end, has_arrow in edges:
            onward = any(math.dist(x[0], end) < 1 for x in edges)
            fed = any(math.dist(x[1], start) < 1 for x in edges)
            assert touches(end, bodies, "top") if has_arrow else onward
            assert fed or touches(start, bodies, "bottom")


@pytest.mark.parametrize("width", [300, 1000])
def test_it_opens_on_the_failure_with_the_way_from_its_cause(show, width):
    view = show(models.failing().graph, width)
    expect(view.selected).to_have_attribute("aria-label", "2, Linear, error")
    expect(view.selected).to_be_in_viewport(ratio=1)
    expect(view.crumbs).to_have_text(["Net", "blocks.4", "mlp", "2"])
    expect(view.details).to_contain_text("(2, 8, 5)")
    assert view.root.locator(".tsg-blamed .tsg-arrow").count() == 2
    view.root.get_by_role("button", name=re.compile("^cause")).click()
    expect(view.selected).to_have_attribute("aria-label", "transpose, cause")
    expect(view.selected).to_be_in_viewport(ratio=1)
    expect(view.details).to_contain_text("return x.transpose(1, 2).relu()")
    assert view.page.evaluate("document.documentElement.scrollWidth") == width
    view.page.set_viewport_size({"width": 1300 - width, "height": 450})
    view.settle()
    expect(view.selected).to_be_in_viewport(ratio=1)


def test_the_keyboard_alone_will_do(show):
    view = show(models.healthy().graph)
    view.tree.focus()
    view.keys("End", "ArrowUp", "ArrowUp", "ArrowUp", "ArrowRight", "ArrowRight", "ArrowDown")
    expect(view.crumbs).to_have_text(["Net", REPEAT, "blocks.1"])
    expect(view.tree).to_have_attribute("aria-activedescendant", view.selected.get_attribute("id"))
    x, y, width = view.place(view.selected)
    view.keys("Shift+ArrowLeft")
    assert view.place(view.selected) == pytest.approx((x + 80, y, width), abs=0.1)
    view.keys("+")
    assert view.place(view.selected)[2] == pytest.approx(width * 1.3, abs=1)
    view.keys("ArrowLeft", "ArrowLeft")
    expect(view.boxes).to_have_count(8)
    view.keys("Escape")
    expect(view.details).to_have_count(0)
    view.keys("/", *"tanh")
    expect(view.root.get_by_role("listbox").get_by_role("option")).to_have_count(6)
    view.keys("ArrowDown", "Enter")
    expect(view.crumbs).to_have_text(["Net", REPEAT, "blocks.1", "mlp", "1"])


def test_dragging_pans_and_the_wheel_zooms_with_control(show):
    view = show(models.healthy().graph)
    head, mouse = view.box("head"), view.page.mouse
    x, y, width = view.place(head)
    mouse.move(100, 300)
    mouse.down()
    mouse.move(150, 320)
    mouse.up()
    assert view.place(head) == pytest.approx((x + 50, y + 20, width), abs=0.1)
    view.page.keyboard.down("Control")
    mouse.wheel(0, -100)
    view.page.keyboard.up("Control")
    view.settle()
    assert view.place(head)[2] > width * 1.1
    view.press("Fit to view")
    assert view.place(head) == pytest.approx((x, y, width), abs=0.1)


def test_search_finds_what_the_kernel_would(show):
    graph = models.healthy().graph
    view = show(graph)
    for text in ("Linear", "blocks.?", "*.mlp.*:t*", "s.2", "(", "*l*" * 20):
        view.root.get_by_role("combobox", name="Search the graph").fill(text)
        names = [x["name"] for x in explorer_of(graph).answer("search", {"text": text})["matches"]]
        expect(view.root.locator(".tsg-matches bdi")).to_have_text(names)


def test_shape_arithmetic_is_hidden_until_it_is_wanted(show):
    view = show(models.healthy().graph)
    expect(view.box("arange")).to_have_count(0)
    view.box("position").click()
    view.details.get_by_role("button", name="arange").click()
    expect(view.selected).to_have_attribute("aria-label", "arange")
    view.press("Show shape arithmetic")
    expect(view.box("arange")).to_have_count(0)


def test_colours_follow_a_measure_and_are_saved_with_their_legend(show):
    view = show(models.healthy().graph)
    view.root.get_by_label("Colour by").select_option("parameters")
    expect(view.root.get_by_role("img", name="parameters: from 15 to 504")).to_be_visible()
    fills = {}
    for group in view.save().iterfind(".//{*}g[{*}text]"):
        title = group.find("{*}text").text
        if bodies := group.findall("{*}rect"):
            fills[title] = sum(map(int, re.findall(r"\d+", bodies[-1].get("fill"))))
    assert fills[REPEAT] < fills["embed"] < fills["head"] < fills["softmax"]
    assert "504" in fills


def test_subgraphs_open_like_clusters(show, tmp_path):
    view = show(models.control_flow(tmp_path))
    view.find("mul")
    expect(view.crumbs).to_have_text(["model.onnx", "loop", "body", "choose", "else_branch"])
    expect(view.details).to_contain_text("(n, 2) float32")


def test_more_than_2000_boxes_are_refused(show):
    view = show(models.chain(2400).graph)
    view.press("Expand one level")
    view.press("Expand one level")
    drawn = view.boxes.count()
    view.press("Expand one level")
    expect(view.root.locator(".tsg-notice")).to_contain_text("At most 2,000 boxes")
    assert 1200 < view.boxes.count() == drawn


def test_names_stay_text(show):
    view = show(models.hostile().graph)
    view.find("img")
    view.root.get_by_role("combobox", name="Search the graph").focus()
    expect(view.root.get_by_role("listbox")).to_contain_text(HOSTILE)
    expect(view.details).to_contain_text(HOSTILE)
    expect(view.crumbs.first).to_have_text(HOSTILE)
    expect(view.page.locator("img")).to_have_count(0)
    saved = view.save()
    assert HOSTILE in "".join(saved.itertext())
    elements = {x.tag.partition("}")[2] for x in saved.iter()}
    assert elements == {"svg", "g", "rect", "path", "text", "tspan"}


def test_names_stay_text_in_plotly(page, tmp_path):
    models.hostile().graph.plot().write_html(tmp_path / "plot.html")
    page.goto((tmp_path / "plot.html").as_uri())
    expect(page.locator(".gtitle")).to_have_text(f"Graph of {HOSTILE}")
    expect(page.locator("text.slicetext", has_text="$x$")).to_contain_text(HOSTILE)


def test_with_a_kernel_it_follows_the_debugger_and_leaves_the_wheel_to_the_page(lab, pytestconfig):
    lab.open("graph.ipynb")
    lab.run(f"""
import sys; sys.path.append({str(pytestconfig.rootpath)!r})
import tensorscope as ts
from tests.graph import models
scope = ts.load(models.Net())
dbg = scope.debug(models.ids()).goto(6)
""")
    lab.command("tensorscope:graph")
    view = View(lab.page, lab.graph)
    expect(view.crumbs).to_have_text(["Net", "blocks.0", "mlp", "1"])
    view.press("Zoom in")
    before = view.place(view.box("norm"))
    lab.run("dbg.step();")
    expect(view.crumbs.last).to_have_text("2")
    assert view.place(view.box("norm")) == pytest.approx(before, abs=1)
    lab.run("dbg.goto(33);")
    expect(view.crumbs).to_have_text(["Net", REPEAT, "blocks.5", "add"])
    expect(view.selected).to_be_in_viewport()
    expect(view.box("blocks.0")).to_have_attribute("aria-expanded", "true")
    view.find("blocks.2.mlp")
    view.press("Hook")
    expect(view.details.get_by_role("button", name="Hook")).to_have_count(0)
    expect(view.crumbs.last).to_have_text("mlp")

    inline = View(lab.page, lab.run("graph = models.healthy().graph\ngraph"))
    prevented = """surface => !surface.dispatchEvent(
        new WheelEvent("wheel", { deltaY: 50, bubbles: true, cancelable: true }))"""
    assert (inline.tree.evaluate(prevented), view.tree.evaluate(prevented)) == (False, True)
