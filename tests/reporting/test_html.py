"""The pages, in real Chromium."""

import os
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from torch import nn

import fp16doctor
from fp16doctor.reporting.html import pages
from tests import zoo

pytestmark = pytest.mark.slow
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PIXELS = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(104, 18, canvas.width - 104, canvas.height - 18);
    let orange = 0;
    for (let at = 0; at < data.length; at += 4) orange += data[at + 3] > 200 && data[at] > 150 && data[at + 2] < 100;
    return orange;
}"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def visit(browser):
    problems = []

    def open_page(file, scheme="light"):
        page = browser.new_page(color_scheme=scheme, offline=True)
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
        page.goto(Path(file).resolve().as_uri())
        return page

    yield open_page
    assert problems == []


def written(report):
    Path("report.html").write_text(pages.report_page(report), encoding="utf-8")
    return "report.html"


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 23, 28)")])
def test_the_verdict_fix_and_crossing_layer_show_in_both_schemes(cli, visit, scheme, background):
    cli("scan", zoo.CASES / "ffn_outlier.py", "--steps", 2, "--html", "report.html")
    page = visit("report.html", scheme)
    expect(page.locator("body")).to_have_css("background-color", background)
    expect(page.locator("#verdict")).to_have_text("broken")
    expect(page.locator("#fix")).to_be_in_viewport()
    expect(page.locator(".finding pre").first).to_contain_text("self.down(")
    expect(page.locator("#crossing .over")).to_contain_text(["▲ layers.4.down"])
    assert page.locator("#activations").evaluate(PIXELS) > 0


def test_the_slider_shows_what_would_flush_or_overflow(visit):
    page = visit(written(zoo.scan_case("healthy_convnet")))
    expect(page.locator("#effect")).to_contain_text("0 layers overflow")
    calm = page.locator("#gradients").evaluate(PIXELS)
    page.locator("#scale").fill("40")
    expect(page.locator("#effect")).to_contain_text("0.0% of values flush, 15 layers overflow")
    assert page.locator("#gradients").evaluate(PIXELS) > calm + 1000
    page.locator("#scale").fill("-16")
    assert float(page.locator("#effect").inner_text().split()[1].rstrip("%")) > 50
    assert page.locator("#errors .chart .mark").count() >= 7


def test_two_thousand_modules_can_be_searched(visit):
    torch.manual_seed(0)
    groups = (
        nn.Sequential(nn.Linear(32, 32), *(nn.Identity() for _ in range(97)), nn.LayerNorm(32)) for _ in range(20)
    )
    given = {"schema": 1, "modules": {"13.0": "fp32"}}
    page = visit(
        written(fp16doctor.scan(nn.Sequential(*groups), zoo.data(), zoo.classify, steps=1, precision_map=given))
    )
    expect(page.locator("#matches")).to_have_text("2001 of 2001")
    expect(page.locator("#tree .fp32")).to_be_visible()
    page.locator("#search").fill("linear FP32")
    expect(page.locator("#tree code")).to_have_text(["13.0"])
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_names_stay_text(visit):
    name = '</script><img src=x onerror="alert(1)">{{ 7 * 7 }}'
    report = fp16doctor.scan(nn.Sequential(OrderedDict({name: zoo.Loud()})), zoo.data(), zoo.classify, steps=1)
    page = visit(written(report))
    expect(page.locator(".finding .module")).to_have_text(name)
    expect(page.locator("#crossing")).to_contain_text(name)
    expect(page.locator("#tree")).to_contain_text(name)
    assert page.locator("img").count() == 0


def test_tune_bench_and_watch_have_pages_of_their_own(cli, visit):
    cli("tune", zoo.CASES / "silent_norm.py", "--verify", 5, "--html", "tune.html")
    page = visit("tune.html")
    assert (page.locator("#curves .chart polyline").count(), page.locator("#trials .chart .mark").count()) == (3, 3)
    cli("bench", zoo.CASES / "silent_norm.py", "--batch-sizes", "4,8", "--html", "bench.html")
    assert visit("bench.html").locator("#speed .chart polyline").count() >= 5
    cli("watch", "--steps", 3, "--html", "watch.html", zoo.ROOT / "examples/clips_too_early.py")
    expect(visit("watch.html").locator(".finding")).to_contain_text("LP001")
