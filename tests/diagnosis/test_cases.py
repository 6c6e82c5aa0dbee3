import re

import pytest

from fp16doctor.records.map_file import parse
from tests.zoo import CASES, EXPECTED, scan_case


def marked_lines(name):
    lines = (CASES / f"{name}.py").read_text().splitlines()
    return [number for number, line in enumerate(lines, start=1) if "# <- fault" in line]


@pytest.mark.parametrize("name", EXPECTED)
def test_the_verdict_is_right_and_the_first_error_names_the_fault_and_its_line(name):
    expected, report = EXPECTED[name], scan_case(name)
    assert report.verdict == expected["verdict"], report.findings
    if expected["verdict"] == "safe":
        assert {finding.severity for finding in report.findings} <= {"note"}
        assert report.loss_scale.min < report.loss_scale.suggested < report.loss_scale.max
        return
    first = report.findings[0]
    assert (first.severity, first.code, first.module) == ("error", expected["code"], expected["module"])
    if "advice" in expected:
        assert re.search(expected["advice"], first.fix)
    if lines := marked_lines(name):
        assert first.file.endswith(f"{name}.py")
        assert first.line in lines


@pytest.mark.parametrize("name", [name for name, expected in EXPECTED.items() if "cure" in expected])
def test_the_listed_cure_leaves_no_error(name):
    report = scan_case(name, parse({"schema": 1} | EXPECTED[name]["cure"]))
    assert report.exit_status() == 0, report.findings


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXPECTED)
def test_a_real_gpu_gives_the_emulations_verdict(name):
    emulated, real = scan_case(name), scan_case(name, device="cuda")
    assert real.verdict == emulated.verdict
    errors = [
        [(each.module, each.line) for each in report.findings if each.severity == "error"]
        for report in (real, emulated)
    ]
    assert errors[0][:1] == errors[1][:1]
