"""The page of `kiln view`, in the Chromium that is on the PATH."""

import shutil

import onnx
import pytest
from cli.samples import make_model
from harness import random
from playwright.sync_api import expect, sync_playwright

from tensorkiln.cli import main

LAYERS = 1250  # of four nodes each
HOSTILE = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    layers = (
        f"[mix{n}] p{n} = MatMul(v{n}, w) [squash{n}] t{n} = Tanh(p{n}) "
        f"[back{n}] q{n} = MatMul(t{n}, w) [skip{n}] v{n + 1} = Add(q{n}, v{n})"
        for n in range(LAYERS)
    )
    ports = f"(float[8, 16] v0) => (float[8, 16] v{LAYERS})"
    model = make_model(f"{ports} {{ [idle] s = Shape(v0) {' '.join(layers)} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(16, 16), "w"))
    model.graph.node[1].name = HOSTILE
    folder = tmp_path_factory.mktemp("view")
    onnx.save(model, path := folder / "<b>model.onnx")
    with pytest.raises(SystemExit, match="0"):
        main(["view", str(path), "-o", str(folder / "page.html")])
    return (folder / "page.html").as_uri()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, address):
    """It must load nothing else, raise nothing, and break no rule of its security policy."""
    page, events = browser.new_page(viewport={"width": 1400, "height": 800}, offline=True), []
    page.on("request", lambda request: events.append(request.url))
    for kind in ("pageerror", "console", "dialog"):
        page.on(kind, lambda event: events.append(event))
    page.goto(address)
    yield page
    page.close()
    assert events == [address]


def test_layers_are_folded_and_only_visible_rows_are_drawn(page):
    rows = page.locator("#rows .row")
    assert rows.count() < 10
    page.locator(".fold").click()
    page.locator("#list").evaluate("list => list.scrollTop = list.scrollHeight")
    expect(rows.last).to_contain_text(f"v{LAYERS}")
    assert 20 < rows.count() < 40 and page.locator("#edges *").count() < 120


def test_a_node_leads_to_its_kernel_and_that_to_its_code(page):
    page.keyboard.press("/")
    page.keyboard.type("SQUASH1234")
    expect(page.locator("#count")).to_have_text("1 found")
    page.locator("#rows .row").click()
    expect(page.locator("#details")).to_contain_text("mix1234")
    expect(page.locator("pre")).to_contain_text("def matmul_")
    page.get_by_role("button", name="Assembly").click()
    expect(page.locator("pre")).to_contain_text("ret")
    page.locator("#search").fill("idle")
    expect(page.locator("#rows .row")).to_contain_text("no kernel")


def test_declined_rewrites_lead_to_their_nodes(page):
    page.get_by_role("button", name="Declined rewrites").click()
    page.locator("#rows .row", has_text="recognize_attention").click()
    page.locator("#details li", has_text="back7").first.click()
    expect(page.locator("#rows .chosen")).to_contain_text("Add")


def test_kernels_the_memory_chart_and_the_keys_choose(page):
    page.get_by_role("button", name="Kernels by time").click()
    expect(page.locator("#rows .row").first).to_contain_text("matmul_")
    page.locator("#memory-chart").click(position={"x": 0, "y": 5})
    page.keyboard.press("ArrowUp")
    expect(page.locator("#details h2")).to_have_text("v0")


def test_names_stay_text(page):
    page.locator("#search").fill("onerror")
    page.locator("#rows .row").click()
    expect(page.locator("#details")).to_contain_text(HOSTILE)
    expect(page.locator("h1")).to_have_text("<b>model.onnx")
    assert page.locator("img, b").count() == 0
