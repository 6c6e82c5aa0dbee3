"""The pages, in real Chromium."""

import itertools
import math
import os
import re
import runpy
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from torch import nn

import fp16doctor
from fp16doctor.emulation.switch import cuda_numerics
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
    expect(page.locator("#fix code").last).to_have_text("fp16doctor tune --rescale")
    expect(page.locator(".finding pre").first).to_contain_text("self.down(")
    expect(page.locator("#crossing .over")).to_contain_text(["▲ layers.4.down"])
    assert page.locator("#activations").evaluate(PIXELS) > 0


def test_the_slider_shows_what_would_flush_or_overflow(visit):
    page = visit(written(zoo.scan_case("healthy_convnet")))
    expect(page.locator("#effect")).to_contain_text("0 layers overflow")
    calm = page.locator("#gradients").evaluate(PIXELS)
    page.locator("#scale").fill("40")
    expect(page.locator("#effect")).to_contain_text("0% of values flush, 15 layers overflow")
    expect(page.locator("#effect")).to_contain_text("a scaler skips the step and backs off")
    assert page.locator("#gradients").evaluate(PIXELS) > calm + 1000
    page.locator("#scale").fill("-16")
    assert float(page.locator("#effect").inner_text().split()[1].rstrip("%")) > 50


def test_the_error_chart_names_each_layer_worst_first(visit):
    report = zoo.scan_case("healthy_convnet")
    errors = {module.name: module.error for module in report.modules if module.error}
    page = visit(written(report))
    expect(page.locator("#errors td code")).to_have_text(sorted(errors, key=errors.get, reverse=True))
    assert min(errors.values()) < 0.001
    expect(page.locator("#errors td.number").last).to_have_text("<0.1%")


def test_a_name_leads_to_its_column_and_the_keyboard_reaches_what_the_mouse_does(visit):
    page = visit(written(zoo.scan_case("ffn_outlier")))
    page.set_viewport_size({"width": 900, "height": 420})
    for place in ("#fix", ".finding", "#crossing", "#tree"):
        page.locator("#activations").press("Home")
        page.locator(f"{place} a[data-layer='layers.4.down']").press("Enter")
        expect(page.locator("#activations-pointed")).to_contain_text("layers.4.down")
        expect(page.locator("#activations-pointed")).to_be_in_viewport()
    page.locator("footer").scroll_into_view_if_needed()
    page.locator("#search").press("Shift+Tab")
    expect(page.locator("#gradients-pointed")).to_be_in_viewport(ratio=1)
    page.locator("#next").focus()
    assert page.evaluate("getSelection().toString()").strip() == page.locator("#next").inner_text().strip()


def test_the_tree_marks_every_peak_past_the_limit_and_follows_its_filter_after_back(visit):
    report = zoo.scan_case("ffn_outlier")
    page = visit(written(report))
    past = [module for module in report.modules if (module.activation.max or 0) > 65_504]
    assert page.locator("#tree .peak", has_text=re.compile("▲|past the limit")).count() == len(past) > 1
    page.locator("#search").fill("4.down")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#search")).to_have_value("4.down")
    expect(page.locator("#tree code")).to_have_text(["layers.4.down"])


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


def test_tunes_page_agrees_with_itself_and_its_loop_trains_as_it_stands(cli, visit):
    model_file = zoo.CASES / "ffn_outlier.py"
    cli("tune", model_file, "--steps", 2, "--verify", 5, "--html", "tune.html")
    page = visit("tune.html")
    assert (page.locator("#curves .chart polyline").count(), page.locator("#trials .chart .mark").count()) == (3, 3)
    expect(page.locator("#against-fp32")).to_contain_text("After 5 steps of training, the loss differs by <0.1%")
    expect(page.locator("h1")).to_contain_text("2 trials")
    expect(page.locator("#trials td:first-child")).to_have_text(["1", "2", "2"])
    page.locator("#search").fill("fp32")
    expect(page.locator("#tree code")).to_have_text(["layers.4.down"])

    own = runpy.run_path(str(model_file))
    model, batches = own["build_model"](), list(itertools.islice(own["batches"](), 2))
    before = model.head.weight.clone()
    own |= {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "batches": lambda: batches}
    with cuda_numerics():
        exec(page.locator("#loop").inner_text(), own)
        own["precision"].remove()
    assert (own["value"].isfinite(), torch.equal(model.head.weight, before)) == (True, False)


def test_bench_and_watch_have_pages_of_their_own(cli, visit):
    cli("bench", zoo.CASES / "silent_norm.py", "--batch-sizes", "4,8", "--html", "bench.html")
    assert visit("bench.html").locator("#speed .chart polyline").count() >= 5
    cli("watch", "--steps", 3, "--html", "watch.html", zoo.ROOT / "examples/clips_too_early.py")
    page = visit("watch.html")
    expect(page.locator(".finding")).to_contain_text("LP001")
    expect(page.locator("#fix")).to_contain_text("clips_too_early.py:17")
    expect(page.locator("#effect")).to_contain_text("65,536:")


def test_the_heat_maps_work_by_keyboard_name_the_right_peak_and_lead_to_the_tree(visit):
    report = zoo.scan_case("healthy_convnet")
    page, first = visit(written(report)), next(module for module in report.modules if module.name == "0.0")
    peaks = {"activations": first.activation.max, "gradients": max(first.gradient.max, first.weight_gradient.max or 0)}
    for canvas, peak in peaks.items():
        page.locator(f"#{canvas}").press("ArrowRight")
        label = page.locator(f"#{canvas}-pointed")
        expect(label).to_be_in_viewport()
        assert float(re.search(r"peak ([\d.e-]+)", label.inner_text())[1]) == pytest.approx(peak, rel=0.01)
    page.locator("#gradients").press("Enter")
    expect(page.locator("#search")).to_have_value(first.name)
    expect(page.locator("#tree")).to_be_in_viewport()


def test_chart_slider_and_text_agree_where_the_scale_is_too_low(visit):
    report = zoo.scan_case("tiny_gradients")
    page, worst = visit(written(report)), report.findings[0].values
    assert max(module.error or 0 for module in report.modules) == pytest.approx(worst["error"], rel=0.1)
    expect(page.locator("#errors h2")).to_contain_text("starting loss scale of 65,536")
    expect(page.locator("#effect")).to_contain_text(re.compile("^65,536: .* below the window"))
    expect(page.locator("#window")).to_be_visible()
    page.locator("#scale").fill(str(int(math.log2(report.loss_scale.suggested))))
    expect(page.locator("#effect")).to_contain_text("inside the window")
    page.locator("#scale").fill("60")
    expect(page.locator("#effect")).to_contain_text(re.compile(r"overflow \(\w"))
    page.goto("about:blank")
    page.go_back()
    shift = int(page.locator("#scale").input_value())
    expect(page.locator("#effect")).to_contain_text("65,536:" if shift == 16 else f"2^{shift}:")


def test_fifty_findings_share_one_fix_and_each_layer_has_one_mark_and_one_peak(visit):
    torch.manual_seed(0)
    report = fp16doctor.scan(nn.Sequential(*(zoo.Loud() for _ in range(50))), zoo.data(), zoo.classify, steps=1)
    page = visit(written(report))
    assert len(report.findings) == 50
    expect(page.locator("#fix")).to_contain_text("and 42 more below")
    peaks = {module.name: module.activation.max for module in report.modules}
    assert [finding.module for finding in report.findings if finding.values["peak"] != peaks[finding.module]] == []
    assert page.locator("#tree").inner_text().count("▲") == 50


COMMANDS = {
    "scan": ["scan", zoo.CASES / "attention_logits.py", "--steps", 2],
    "bfloat16": ["scan", zoo.CASES / "rotary_positions.py", "--steps", 2, "--dtype", "bf16"],
    "inference": ["scan", zoo.ROOT / "tests/real/tiny_gemma.py", "--steps", 1, "--mode", "inference"],
    "tune": ["tune", zoo.CASES / "attention_logits.py", "--steps", 2, "--verify", 3],
    "rescale": ["tune", zoo.CASES / "ffn_outlier.py", "--steps", 2, "--rescale"],
    "no map": ["tune", zoo.CASES / "broken_in_fp32.py", "--steps", 2],
    "bench": ["bench", zoo.CASES / "silent_norm.py", "--batch-sizes", "4,8", "--timeout", 10],
}
SHOWN = {
    "scan": "bfloat16 is",
    "bfloat16": "bfloat16's steps",
    "inference": "KL divergence",
    "tune": r"(?s)precision_map.json is written.*final loss.*activation peak 10\d,\d\d\d",
    "rescale": r"(?s)An estimate.*output factor",
    "no map": "FP32 fails too",
    "bench": "recommended",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_page_says_what_to_do_next_and_is_readable_at_500_pixels(cli, visit, name):
    command, model_file, *options = COMMANDS[name]
    # A path has no place at which a line may break, and this one is wider than the page.
    folder = Path("home/researcher/projects/language_models/experiments/mixed_precision/second_attempt").resolve()
    folder.mkdir(parents=True)
    cli(command, shutil.copy(model_file, folder), *options, "--html", "page.html")
    page = visit("page.html")
    page.set_viewport_size({"width": 500, "height": 900})
    expect(page.locator("#next")).to_contain_text(re.compile("fp16doctor|torch"))
    assert re.search(SHOWN[name], page.locator("main").inner_text())
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    heights = page.locator(".chart text").evaluate_all(
        "labels => labels.map(one => one.getBoundingClientRect().height)"
    )
    assert min(heights, default=12) >= 11
