import json
from pathlib import Path

import pytest

from tests.zoo import CASES

RULE = """\
code = "MY001"
name = "large-logits"
severity = "warning"
message = "The {op} in {module} reaches {peak}."
fix = "Shrink it. {op.__class__}"
[when]
signal = "peak"
module = "3"
ops = ["mm"]
above = { peak = 1000 }
"""


def scan(cli, *options, model=CASES / "distance_cancels.py"):
    result = cli("scan", model, "--steps", 2, "--json", "report.json", *options)
    report = json.loads(Path("report.json").read_text())
    return result.exit_code, report, [finding["code"] for finding in report["findings"]]


def write_rule(text=RULE):
    Path("mine").mkdir(exist_ok=True)
    Path("mine/rule.toml").write_bytes(text.encode())


def test_a_users_rule_fires_and_its_text_reaches_no_attribute(cli):
    write_rule("\ufeff" + RULE.replace("\n", "\r\n"))
    _, report, codes = scan(cli, "--rules", "mine", "--select", "MY")
    assert codes == ["MY001"]
    assert report["findings"][0]["message"].startswith("The mm in 3 reaches 12,")
    assert report["findings"][0]["fix"] == "Shrink it. {op.__class__}"


def test_ignoring_changes_the_exit_status_and_nothing_measured(cli):
    status, whole, _ = scan(cli)
    quiet_status, quiet, codes = scan(cli, "--ignore", "pr002,OV")
    assert (status, quiet_status, codes) == (1, 0, [])
    assert quiet["verdict"] == "broken"
    assert quiet["modules"] == whole["modules"]


def test_pyproject_sets_the_defaults_from_any_folder_below_it(cli, monkeypatch):
    write_rule()
    Path("pyproject.toml").write_text('[tool.fp16doctor]\nrules = ["mine"]\nignore = ["cancellation"]\n')
    Path("below").mkdir()
    monkeypatch.chdir("below")
    assert scan(cli)[2] == ["MY001"]


def test_a_comment_silences_its_own_line_only(cli):
    source = (CASES / "focal_loss.py").read_text()
    Path("model.py").write_text(source.replace("# <- fault", "# fp16doctor: ignore[OV001, LS001]", 1))
    _, report, _ = scan(cli, model="model.py")
    assert [finding["line"] for finding in report["findings"]] == [24]
    assert report["ignored"] == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("severity", "severty", "Did you mean 'severity'"),
        ('"peak"', '"peek"', "Did you mean 'peak'"),
        ("{ peak = 1000 }", '{ peak = "1000" }', "must be a number"),
        ("{peak}", "{size}", "placeholder"),
        ("MY001", "OV001", "is taken"),
        ('ops = ["mm"]', 'ops = ["mm"]\nops = []', "not valid TOML"),
        ('ops = ["mm"]', "ops = " + "[" * 5000 + "]" * 5000, "limit of 8"),
        ("[when]", "#" * 70_000 + "\n[when]", "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_rule_is_refused_with_its_file_and_cause(cli, old, new, message):
    write_rule(RULE.replace(old, new))
    result = cli("rules", "--rules", "mine")
    assert result.exit_code == 2
    assert "rule.toml" in result.stderr
    assert message in result.stderr


def test_rules_lists_and_explains(cli):
    assert "product overflows FP16" in cli("rules").stdout
    assert "Use instead:" in cli("rules", "ov001").stdout
    assert cli("rules", "OV999").exit_code == 2
