import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import torch

import fp16doctor
from tests.zoo import CASES, ROOT

GOOD = (ROOT / "fp16doctor/workload/starter.txt").read_text()
RETURN = "    return F.cross_entropy(model(inputs), labels)"


def strict_json(path):
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)


def validate(path, schema):
    schema = strict_json(ROOT / "docs" / "schemas" / f"{schema}.schema.json")
    jsonschema.Draft202012Validator(schema).validate(strict_json(path))


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["scan", "--help"], ["rules"]])
def test_help_and_version_do_not_import_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fp16doctor", *arguments], capture_output=True, text=True, check=True
    )
    assert result.stdout
    assert "torch" not in {line.split()[-1] for line in result.stderr.splitlines()}


def test_scan_then_a_bare_tune_then_scan_with_the_map(cli):
    model = CASES / "ffn_outlier.py"
    scanned = cli("scan", model, "--steps", 3, "--seed", 5)
    assert scanned.exit_code == 1
    assert scanned.stdout.startswith("broken")
    assert scanned.stdout.rstrip().endswith("fp16doctor fix")
    assert "fp16doctor tune gives a map" in scanned.stdout
    assert max(map(len, scanned.stdout.splitlines())) <= 80
    assert "\x1b" not in scanned.stdout

    assert cli("tune", "--json", "tune.json").exit_code == 0
    tuned = strict_json("tune.json")
    assert (tuned["trials"], tuned["run"]["steps"], tuned["run"]["seed"]) == (2, 3, 5)
    assert strict_json("precision_map.json")["modules"] == {"layers.4.down": "fp32"}
    validate("precision_map.json", "map")
    assert cli("scan", model, "--map", "precision_map.json", "--fail-on", "warning").exit_code == 0


def test_no_map_is_written_when_none_can_cure_it(cli):
    assert cli("tune", CASES / "broken_in_fp32.py").exit_code == 1
    assert not Path("precision_map.json").exists()


@pytest.mark.parametrize("name", ["nan_in_data", "eps_rounds_to_zero", "variance_cancels", "healthy_convnet"])
def test_the_report_is_strict_json_that_fits_its_schema(cli, name):
    cli("scan", CASES / f"{name}.py", "--steps", 3, "--json", "report.json")
    validate("report.json", "report")


def test_fail_on_warning_and_github_annotations(cli):
    Path("a,b.py").write_text(GOOD.replace(RETURN, "    return F.cross_entropy(model(inputs) * 3e4 / 3e4, labels)"))
    assert cli("scan", "a,b.py").exit_code == 0
    result = cli("scan", "a,b.py", "--fail-on", "warning", "--format", "github")
    first = result.stdout.splitlines()[0]
    assert result.exit_code == 1
    assert first.startswith("::warning file=a%2Cb.py,line=23,title=OV008 ")
    assert "%0AFix:" in first


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, [], "There is no file model.py"),
        ("def build_model(:", [], "model.py:1: syntax error"),
        (GOOD.replace("def loss(", "def los("), [], "no function loss(model, batch). Did you mean 'los'?"),
        (GOOD.replace("def loss(model, batch)", "def loss(batch)"), [], "callable as loss(model, batch)"),
        (GOOD.replace(RETURN, "    return model(inputs)"), [], "must return a scalar"),
        (GOOD.replace(RETURN, RETURN + ".item()"), [], "not float"),
        (GOOD.replace(RETURN, RETURN + ".detach()"), [], "no gradient"),
        (GOOD.replace("while True", "while False"), [], "gave no batch"),
        (GOOD, ["--map", "bad.json"], "Did you mean '2'?"),
        (GOOD, ["--map", "model.py"], "not valid JSON"),
        (GOOD, ["--map", "bad.json", "--mode", "master"], "The map is for mode 'autocast'"),
        (GOOD, ["--json", "missing/report.json"], "there is no folder"),
        (GOOD, ["--json", "model.py"], "would overwrite"),
        (GOOD, ["--device", "tpu"], "must be cpu, cuda"),
        (GOOD, ["--mode", "mastr"], "Did you mean 'master'?"),
    ],
    ids=lambda value: "" if not isinstance(value, str) or "\n" in value else value,
)
def test_bad_input_gets_one_message_and_no_traceback(cli, source, options, message):
    Path("bad.json").write_text('{"schema": 1, "modules": {"2.": "fp32"}}')
    if source is not None:
        Path("model.py").write_text(source)
    result = cli("scan", "model.py", *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["scan", "--steps", 10**9],
        ["watch", "--steps", 10**30],
        ["tune", "--verify", 10**30],
        ["scan", "--batch-size", 10**9],
        ["bench", "--batch-sizes", 10**30],
    ],
    ids=str,
)
def test_a_count_past_the_limit_is_refused_at_once(cli, arguments):
    result = cli(*arguments, "model.py")
    assert (result.exit_code, "1000000" in result.stderr.replace(",", "")) == (2, True)
    assert arguments[1] in result.stderr


@pytest.mark.parametrize(("function", "option"), [("scan", "steps"), ("tune", "steps"), ("tune", "verify")])
def test_the_python_api_refuses_such_a_count_before_it_reads_a_batch(function, option):
    model = torch.nn.Linear(2, 2)
    with pytest.raises(fp16doctor.InputError, match=f"{option} is 1,000,001, but must be at most 1,000,000"):
        getattr(fp16doctor, function)(model, lambda: pytest.fail("A batch was read."), max, **{option: 1_000_001})


def test_capture_takes_steps_up_to_the_limit_and_no_more():
    assert len(fp16doctor.capture(1_000_000)) == 0
    with pytest.raises(fp16doctor.InputError, match="steps is 1,000,001, but must be at most 1,000,000"):
        fp16doctor.capture(1_000_001)


def test_a_name_that_is_not_utf_8_reaches_each_report(cli):
    name = os.fsdecode(b"caf\xe9.py")
    Path(name).write_text(GOOD)
    assert cli("scan", name, "--steps", 1, "--json", "report.json", "--html", "report.html").exit_code == 0
    assert strict_json("report.json")["run"]["source"] == name
    Path(name).write_text(GOOD.replace("model(inputs), labels", "model(inputs * 1e5), labels"))
    assert "file=caf\\udce9.py" in cli("scan", name, "--steps", 1, "--format", "github").stdout
    assert "caf\\udce9" in Path("report.html").read_text(encoding="utf-8")


def test_an_exception_in_the_users_code_shows_their_frames_and_none_of_ours(cli):
    Path("model.py").write_text(GOOD.replace(RETURN, "    return 1 / 0"))
    result = cli("scan", "model.py")
    assert result.exit_code == 2
    assert "return 1 / 0" in result.stderr
    assert str(ROOT / "fp16doctor") not in result.stderr


@pytest.mark.parametrize(
    ("statement", "status", "message"),
    [("raise KeyboardInterrupt", 130, "interrupted"), ("torch.empty(2**60, dtype=torch.int8)", 3, "Out of memory")],
)
@pytest.mark.parametrize("command", ["scan", "tune"])
def test_an_interrupt_or_a_full_memory_in_the_fp16_run_loses_no_file(cli, command, statement, status, message):
    Path("model.py").write_text(GOOD.replace(RETURN, f"    if torch.is_autocast_enabled('cpu'): {statement}\n{RETURN}"))
    for name in ("report.json", "precision_map.json"):
        Path(name).write_text("earlier")
    result = cli(command, "model.py", "--json", "report.json", "--device", "cpu")
    assert (result.exit_code, message in result.stderr) == (status, True)
    assert Path("report.json").read_text() == Path("precision_map.json").read_text() == "earlier"


def test_names_and_source_lines_stay_text(cli):
    name = "[bold red]x[/]\\x1b[2J"
    model = f'nn.Sequential(__import__("collections").OrderedDict({{"{name}": nn.Linear(32, 10)}}))'
    source = GOOD.replace("nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 10))", model)
    Path("model.py").write_text(
        source.replace("model(inputs), labels)", "model(inputs * 1e5), labels)  # [/oops] :smile:")
    )
    for command in ("scan", "tune"):
        shown = cli(command, "model.py", "--steps", 2).stdout
        assert name in shown
        assert "\x1b" not in shown
        assert command == "tune" or "[/oops] :smile:" in shown


def test_init_writes_a_file_that_scans_and_never_overwrites(cli):
    assert cli("init").exit_code == 0
    assert cli("scan", "model.py").stdout.startswith("safe")
    Path("model.py").write_text("mine")
    assert (cli("init").exit_code, Path("model.py").read_text()) == (2, "mine")


def test_a_file_that_changes_the_folder_moves_no_output(cli):
    Path("source").mkdir()
    Path("source/model.py").write_text(GOOD + "import os\nos.chdir(os.path.dirname(__file__))\n")
    assert cli("tune", "source/model.py", "--steps", 1, "--json", "tuning.json").exit_code == 0
    assert {path.name for path in Path().iterdir()} == {"source", "precision_map.json", "tuning.json", ".fp16doctor"}
    assert [path.name for path in Path("source").iterdir()] == ["model.py"]


SPAWNED = """
class Rows(torch.utils.data.Dataset):
    __len__ = lambda self: 8
    __getitem__ = lambda self, index: (torch.randn(32), index)
def batches():
    return torch.utils.data.DataLoader(Rows(), 4, num_workers=1, multiprocessing_context="spawn")
"""


@pytest.mark.slow
def test_a_spawned_worker_finds_the_model_files_classes():
    Path("model.py").write_text(GOOD + SPAWNED)
    assert subprocess.run([sys.executable, "-m", "fp16doctor", "scan", "model.py"], check=False).returncode == 0


def test_a_study_of_other_data_proves_nothing_and_a_reused_one_says_so(cli):
    Path("model.py").write_text(
        GOOD + "def batches():\n    for gain in open('gains').read().split():\n"
        "        yield torch.randn(8, 32) * float(gain), torch.randint(10, (8,))\ndel build_optimizer\n"
    )
    Path("gains").write_text("1 1 1 1")
    assert [("reused" in cli("tune", "--steps", 2).stdout) for _ in range(2)] == [False, True]
    Path("gains").write_text("1 3e4 3e4 3e4")
    assert "reused" not in cli("tune", "--steps", 2).stdout
    assert cli("scan", "model.py", "--steps", 4, "--map", "precision_map.json").exit_code == 0


def test_a_journal_that_was_cut_recovers(cli):
    Path("model.py").write_text(GOOD)
    cli("tune", "--steps", 1)
    journal = Path(".fp16doctor/studies.log")
    journal.write_bytes(journal.read_bytes()[:-37])
    assert [cli("tune", "--steps", 1).exit_code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "url", ["postgresql://user:MadeUp123@/db?host={}", "postgresql://user@/db?host={}&password=MadeUp123"]
)
def test_a_password_is_never_shown(cli, url):
    """The host is an empty folder of the test's own."""
    Path("model.py").write_text(GOOD)
    result = cli("tune", "--storage", url.format(Path.cwd()))
    assert (result.exit_code, "MadeUp123" in result.output) == (2, False)


def test_tune_keeps_each_map_that_it_replaces(cli):
    Path("model.py").write_text(GOOD)
    for text, copy in [("mine", "precision_map.json.bak"), ("mine again", "precision_map.json.bak1")]:
        Path("precision_map.json").write_text(text)
        assert copy in cli("tune", "--steps", 1).stdout
        assert Path(copy).read_text() == text
    assert "replaced" not in cli("tune", "--steps", 1).stdout


def test_after_a_scan_that_failed_a_bare_tune_does_not_take_the_one_before(cli):
    Path("old.py").write_text(GOOD)
    Path("new.py").write_text(GOOD + "import not_installed_yet")
    assert [cli("scan", name, "--steps", 1).exit_code for name in ("old.py", "new.py")] == [0, 2]
    assert "not_installed_yet" in cli("tune").stderr


def test_a_read_only_folder_is_scanned_and_tuned(cli, monkeypatch, tmp_path_factory):
    home, access = tmp_path_factory.mktemp("home"), os.access
    Path("model.py").write_text(GOOD)
    monkeypatch.setenv("HOME", str(home))
    # Root may write to any folder, whatever its mode.
    monkeypatch.setattr(os, "access", lambda path, *more: Path(path).resolve() != Path.cwd() and access(path, *more))
    assert cli("scan", "model.py", "--steps", 1).exit_code == 0
    assert cli("tune", "--out", home / "map.json", "--json", home / "tune.json").exit_code == 0
    assert (strict_json(home / "tune.json")["run"]["steps"], list(Path().iterdir())) == (1, [Path("model.py")])


def test_a_model_file_never_sees_our_arguments(cli):
    parses = (
        "import argparse\ndef build_model():\n    argparse.ArgumentParser().parse_args()\n    return nn.Linear(32, 10)"
    )
    Path("model.py").write_text(GOOD + parses)
    assert cli("scan", "model.py", "--steps", 1).exit_code == 0


@pytest.mark.parametrize("name", ["scan", "watch", "tune", "run"])
def test_a_scripts_arguments_come_after_a_separator_in_every_command(cli, name):
    Path("train.py").write_text("import sys\nopen('seen', 'w').write(' '.join(sys.argv[1:]))\n")
    cli(name, "train.py", "--", "--steps", "3", "--", "x")
    assert Path("seen").read_text() == "--steps 3 -- x"


def test_the_first_error_is_shown_once_before_the_scan_ends_unless_it_is_ignored(cli):
    shown = cli("scan", CASES / "ffn_outlier.py", "--steps", 2).stderr
    assert shown.count("Found OV002: layer output overflows FP16 in layers.4.down") == 1
    assert shown.index("Found") < shown.index("Weighing")
    assert "Found" not in cli("scan", CASES / "ffn_outlier.py", "--steps", 1, "--ignore", "OV").stderr


@pytest.mark.slow
def test_a_bare_tune_starts_from_the_scan_and_finds_the_map_that_it_would_without(cli):
    model = CASES / "ffn_outlier.py"
    alone = cli("tune", model, "--steps", 2, "--out", "alone.json", "--storage", "alone.log")
    cli("scan", model, "--steps", 2)
    after = cli("tune")
    assert ("Trying 0 in FP32" in alone.stderr, "Trying 0 in FP32" in after.stderr) == (True, False)
    assert Path("alone.json").read_text() == Path("precision_map.json").read_text()


def test_the_next_command_keeps_the_users_options_on_one_line_and_runs(cli):
    (model := Path("a folder with a long name/so that it passes 80 columns.py")).parent.mkdir()
    model.write_text((CASES / "broken_in_fp32.py").read_text())
    last = cli("scan", model, "--steps", 2, "--seed", 7).stdout.splitlines()[-1]
    assert shlex.split(last) == ["fp16doctor", "scan", "--steps", "2", "--seed", "7", str(model)]
    assert cli(*shlex.split(last)[1:]).stdout.splitlines()[-1] == last


FP16_LOOP = """
model, scaler = build_model(), torch.amp.GradScaler("cpu", 1024.0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in batches():
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        value = loss(model, batch)
    scaler.scale(value).backward()
    scaler.step(optimizer)
    scaler.update()
"""


def test_the_next_command_still_takes_a_model_file_for_a_script(cli):
    Path("train.py").write_text((CASES / "broken_in_fp32.py").read_text() + FP16_LOOP)
    last = cli("scan", "--script", "--steps", 2, "train.py").stdout.splitlines()[-1]
    assert shlex.split(last) == ["fp16doctor", "scan", "--steps", "2", "--script", "train.py"]
    Path("train.py").write_text((CASES / "healthy_convnet.py").read_text() + FP16_LOOP)
    last = cli("watch", "--steps", 8, "train.py").stdout.splitlines()[-1]
    assert shlex.split(last) == ["fp16doctor", "scan", "--script", "train.py"]
