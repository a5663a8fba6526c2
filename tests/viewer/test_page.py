"""The page in a headless browser."""

import os
import shutil

import pytest

import pirkit as pk
from pir import scope
from pir.errors import Location
from pirkit.cli import main
from pirkit.viewer.kernels import kernels_page
from pirkit.viewer.onnx_listing import nodes_page
from tests import pretrained
from tests.onnx_in.models import model
from tests.viewer.programs import MARKUP, layers, named, with_a_gap, with_regions

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def tab():
    executable = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if not executable:
        pytest.skip("no browser found: install chromium, or set CHROMIUM to its path")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])
        yield browser.new_page(viewport={"width": 1200, "height": 900})
        browser.close()


@pytest.fixture
def opened(tab, tmp_path):
    """Opens a page's text. It must cause no error, no refusal by its own policy, and no request."""
    path, complaints = tmp_path / "page.html", []

    def complain(event):
        if getattr(event, "url", None) != path.as_uri():
            complaints.append(event)

    def open_page(text):
        path.write_text(text, "utf-8")
        tab.goto(path.as_uri())
        return tab

    for event in ("pageerror", "console", "request"):
        tab.on(event, complain)
    yield open_page
    for event in ("pageerror", "console", "request"):
        tab.remove_listener(event, complain)
    assert complaints == []


@pytest.fixture(scope="module")
def long_page():
    return kernels_page(layers(30), "layers")


def in_view(page, column, rows=".related", part=".name"):
    """A text of each row that the user can see whole."""
    script = """(rows, part) => rows.filter((row) => {
        const box = row.getBoundingClientRect(), list = row.closest(".list").getBoundingClientRect();
        return box.top >= list.top - 1 && box.bottom <= list.bottom + 1;
    }).map((row) => row.querySelector(part).textContent)"""
    return page.eval_on_selector_all(f"#{column} {rows}", script, part)


def click_last(page, column, text):
    page.eval_on_selector(f"#{column} .list", "(list) => { list.scrollTop = list.scrollHeight; }")
    page.evaluate("new Promise(requestAnimationFrame)")
    page.locator(f"#{column} .row", has_text=text).last.click()


def test_a_click_in_any_column_highlights_and_scrolls_to_the_others(opened, long_page):
    page = opened(long_page)
    page.locator("#sources .row", has_text="softmax_0").click()
    assert {"reduce_max", "exp", "reduce_sum"} <= set(in_view(page, "primitives"))
    assert set(in_view(page, "primitives", part=".origin")) == {"softmax"}
    assert ["softmax" in text for text in in_view(page, "steps", part=".call")] == [True]

    click_last(page, "primitives", "exp")
    assert in_view(page, "sources", part=".origin") == ["softmax_29"]
    assert in_view(page, "primitives") == ["exp"]
    assert len(in_view(page, "steps")) == 1
    assert page.get_attribute("#fusion-links path", "d").count("M") == 1

    page.keyboard.press("ArrowRight")
    assert in_view(page, "steps", ".selected") == in_view(page, "steps")
    page.keyboard.press("Escape")
    assert page.locator(".related").count() == 0

    page.eval_on_selector("#steps .list", "(list) => { list.scrollTop = 0; }")
    page.locator("#steps .row", has_text="kernel 0").click()
    assert in_view(page, "sources", part=".origin")[0] == "matmul_0"
    assert in_view(page, "primitives", ".row")
    assert page.locator(".row").count() < 100  # of more than 500


def test_search_and_op_counts(opened, long_page):
    page, lowered = opened(long_page), layers(30)
    pk.to_prim(lowered)
    assert page.locator(".of-sources .count").all_text_contents() == ["matmul30", "relu30", "softmax30"]
    assert f"exp{lowered.op_counts()['exp']}" in page.locator(".of-primitives .count").all_text_contents()

    page.keyboard.press("/")
    page.keyboard.type("_17 SOFT")
    assert in_view(page, "sources", ".row", ".origin") == ["softmax_17"]
    assert in_view(page, "steps", ".row") == []
    page.keyboard.press("Enter")
    assert len(in_view(page, "steps")) == 1  # a relative shows although it does not match

    page.click("#show-counts")
    page.locator(".of-primitives .count", has_text="reduce_max").click()
    assert page.text_content("#primitives small") == "30 found"
    assert set(in_view(page, "primitives", ".row")) == {"reduce_max"}


def test_a_kernel_shows_its_loops_and_the_source_that_is_compiled(opened):
    page = opened(kernels_page(with_regions(), "regions"))
    page.locator("#steps .row", has_text="tanh").first.click()
    assert "= tanh(" in page.text_content("pre")
    page.click("text=Generated source")
    assert "def kernel" in page.text_content("pre")
    assert page.text_content("pre") in pk.compile(with_regions()).source()
    page.locator("#steps .row", has_text="while").click()
    assert "on the host" in page.text_content("#details")


def test_names_stay_text(opened, scratch_rules):
    page = opened(kernels_page(named(MARKUP), MARKUP))
    assert page.text_content("h1") == MARKUP
    for column in ("sources", "primitives", "steps"):
        page.locator(f"#{column} .row").last.click()
        assert MARKUP in page.text_content("#details")
        assert page.evaluate("[window.injected, document.querySelector('img, #injected')]") == [None, None]
    assert page.locator("script").count() == 2


def test_an_empty_program(opened):
    page = opened(kernels_page(pk.Program(), "empty"))
    page.press("#search", "Enter")
    assert page.locator("h2 b").all_text_contents() == ["0", "0", "0"]


@pytest.fixture
def for_target(opened, tmp_path):
    def show(model, *flags):
        assert main(["show", str(model), "--html", str(tmp_path / "target.html"), "--target", *flags]) == 0
        return opened((tmp_path / "target.html").read_text("utf-8"))

    return show


def test_a_target_has_its_nodes_its_partitions_and_the_reasons(for_target, tmp_path):
    page = for_target(with_a_gap(tmp_path / "model.onnx"), "MatMul,Add,Neg", "--fallback", "--freeze")
    assert in_view(page, "sources", ".row") == ["Transpose", "MatMul", "Erf", "Sub"]
    assert in_view(page, "primitives", ".row") == ["MatMul", "Erf", "Neg", "Add"]
    assert in_view(page, "primitives", ".row", ".origin") == ["partition_0", "on the host", *["partition_1"] * 2]
    assert in_view(page, "steps", ".row") == ["partition_0", "Erf", "partition_1"]
    assert page.locator("h2 b").all_text_contents() == ["4", "4", "2"]
    assert page.locator(".left-out .name").all_text_contents() == ["Erf"] * 3

    page.locator("#sources .row", has_text="difference").click()
    assert (in_view(page, "primitives"), in_view(page, "steps")) == (["Neg", "Add"], ["partition_1"])
    assert page.get_attribute("#lowering-links path", "d").count("M") == 2
    page.locator("#steps .row", has_text="the target lacks Erf").click()
    assert in_view(page, "sources", part=".origin") == ["erf (Erf)"]
    page.locator("#sources .row", has_text="turn").click()
    assert "was folded" in page.text_content("#details")
    page.fill("#search", "left out")
    assert in_view(page, "sources", ".row") == ["Erf"]


def test_a_target_that_takes_a_whole_program(for_target, tmp_path):
    pk.save(layers(1), tmp_path / "model.pir")
    page = for_target(tmp_path / "model.pir", "MatMul,Max,Softmax", "--shape", "batch=3")
    page.locator("#sources .row", has_text="relu_0").click()
    assert (in_view(page, "primitives"), in_view(page, "steps")) == (["Max"], ["the whole model"])
    assert in_view(page, "primitives", part=".types") == ["float32[3, 8]"]


def test_a_node_is_left_out_inside_a_region(for_target, tmp_path):
    with pk.Program() as prog:
        x = prog.input("x", [4], "float32")
        with scope.at_location(Location("choice")):
            y = pk.cond(prog.input("c", [], "bool"), scope.at_location(Location("inner"))(pk.erf), pk.exp, x)
        prog.output("y", y)
    pk.save(prog, tmp_path / "model.pir")
    page = for_target(tmp_path / "model.pir", "If,Exp", "--fallback")
    page.locator("#steps .row", has_text="lacks Erf").click()
    assert (in_view(page, "sources"), in_view(page, "primitives")) == (["erf"], ["Erf"])


def test_names_stay_text_for_a_target(for_target, tmp_path):
    page = for_target(with_a_gap(tmp_path / "model.onnx", MARKUP), "MatMul,Sub", "--fallback", "--freeze")
    assert MARKUP in page.text_content("#signature")
    for column in ("sources", "primitives", "steps"):
        page.locator(f"#{column} .left-out").click()
        assert MARKUP in page.text_content("#details")
        assert page.evaluate("[window.injected, document.querySelector('img, #injected')]") == [None, None]
    assert page.locator("script").count() == 2


@pytest.mark.models
def test_resnet(opened, tmp_path):
    assert main(["show", str(pretrained.resnet50()), "--html", str(tmp_path / "resnet.html")]) == 0
    assert (tmp_path / "resnet.html").stat().st_size < 2e6
    page = opened((tmp_path / "resnet.html").read_text("utf-8"))
    assert "conv2d53" in page.locator(".of-sources .count").all_text_contents()
    click_last(page, "sources", "conv2d")
    assert "conv" in in_view(page, "primitives")
    assert any("conv2d" in text for text in in_view(page, "steps", part=".call"))


def test_an_unknown_op_leads_to_its_nodes(opened):
    text = "(float[n] x) => (float[n] y) { a = custom.Mystery(x)  b = Relu(a)  y = custom.Mystery(b) }"
    page = opened(nodes_page(model(text), "odd.onnx"))
    click_last(page, "steps", "custom.Mystery")
    assert in_view(page, "sources", part=".results") == ["a", "y"]
    click_last(page, "sources", "Relu")
    assert in_view(page, "steps") == []
