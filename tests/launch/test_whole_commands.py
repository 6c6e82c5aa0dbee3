"""Commands in real processes: what they leave behind, however the script ends."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.launch import protected

SECRET = "Made-Up-0123456789"
CARELESS = """
import atexit, os, shutil, subprocess, sys, torch
model = torch.nn.Linear(4, 4)
model.weight.data *= 1e6
optimizer = torch.optim.SGD(model.parameters(), 0.0)
shutil.rmtree("out")
os.mkdir("out")
print("child", subprocess.Popen(["sleep", "600"]).pid)
atexit.register(print, "went on")
print("half a line", end="")
try:
    while True:
        try:
            with torch.autocast("cpu", torch.float16):
                model(torch.ones(1, 4)).sum().backward()
            torch.save(model, "best.pt")
            optimizer.step()
        except:
            print("went on")
finally:
    print("went on")
    os._exit(0)
"""


@pytest.fixture(autouse=True)
def temporary(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tmp")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    yield folder
    assert [path.name for path in folder.iterdir() if not path.name.startswith("torchinductor")] == []


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_scan_tune_and_watch_leave_a_careless_scripts_folder_as_it_was(command, tmp_path_factory):
    Path("out").mkdir()
    for name, text in {"train.py": CARELESS, "best.pt": "old", "out/model.pt": "old"}.items():
        Path(name).write_text(text)
    before, results = protected.snapshot(), tmp_path_factory.mktemp("results")
    for status, arguments in [
        (1, ["scan", "--steps", 2, "train.py", "--", "--hub_token", SECRET]),
        (0, ["tune", "--out", results / "map.json"]),
        (1, ["watch", "--steps", 2, "train.py", f"--hub_token={SECRET}"]),
    ]:
        name, *rest = arguments
        done = command(name, "--json", results / "a.json", "--html", results / "a.html", *rest)
        assert (done.returncode, protected.snapshot()) == (status, before), done.stderr
        assert "changes to best.pt, out." in " ".join(done.stdout.split()), done.stdout
        assert "half a line\n" in done.stderr
        assert "went on" not in done.stdout + done.stderr
        assert is_gone(int(done.stderr.partition("child")[2].split()[0]))
        assert "$HUB_TOKEN" in json.loads((results / "a.json").read_text())["run"]["script"]
        readable = [path for path in (*results.iterdir(), *Path(".fp16doctor").iterdir()) if path.stat().st_mode & 0o77]
        assert SECRET not in done.stdout + done.stderr + "".join(path.read_text() for path in readable)


LAUNCH = f"""
from fp16doctor.cli.outcomes import outcomes
from fp16doctor.launch import supervisor
from jobs import job
import typer
def main():
    with outcomes():
        supervisor.launch(job, ["--password", {SECRET!r}], [], {{}})
typer.run(main)
"""
JOB = f"""
from fp16doctor.errors import InputError
from fp16doctor.launch.script import Script
def job(link):
    if (crash := Script("train.py", ("--password", {SECRET!r})).execute().crash) is not None:
        raise InputError(repr(crash))
"""


def launched(source, **options):
    """The command's own launcher and error handling, around a script that needs no torch."""
    Path("jobs.py").write_text(JOB)
    Path("train.py").write_text(source)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen([sys.executable, "-B", "-c", LAUNCH], start_new_session=True, **options)


WAITING = """
import os, time
try:
    print(os.getpid())
    time.sleep(600)
finally:
    open("last.pt", "w").write("new")
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_ends_the_script_and_leaves_nothing(name, send):
    Path("last.pt").write_text("old")
    number = getattr(signal, name)
    process = launched(WAITING, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    worker = int(process.stdout.readline())
    send(process.pid, number)
    assert (process.communicate()[0].splitlines()[-1], process.returncode) == (
        "interrupted: The command did not finish.",
        128 + number,
    )
    assert (is_gone(worker), Path("last.pt").read_text()) == (True, "old")


def test_the_script_does_not_outlive_a_command_that_is_killed(temporary):
    process = launched(WAITING)
    worker = int(process.stdout.readline())
    process.kill()
    process.communicate()
    assert (is_gone(worker), list(temporary.glob("fp16doctor-*"))) == (True, [])


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        ("import os; os._exit(0)", 3, "ended its process, with status 0"),
        ("import os; os.kill(os.getpid(), 9)", 3, "when memory runs out"),
        ("input('Delete the old run? [y/n] ')", 2, "EOFError"),
        ("import sys; raise ValueError(sys.argv[2])", 2, "ValueError('$PASSWORD')"),
    ],
)
def test_an_end_with_no_result_is_named_and_never_a_success(source, status, said):
    process = launched(source, stdin=subprocess.DEVNULL)
    assert (said in process.communicate()[0], process.returncode) == (True, status)


def test_a_prompt_is_shown_whole_and_answered():
    ours, theirs = pty.openpty()
    process = launched("assert input('Go on? [y/n] ') == 'y'", stdin=theirs, stdout=theirs, stderr=theirs)
    assert os.read(ours, 100) == b"Go on? [y/n] "
    os.write(ours, b"y\n")
    assert process.wait() == 0


LOOKS_AROUND = """
import atexit, os, pickle, sys
class Net: pass
os.chdir("sub")
print(__name__, __file__, __package__, sys.argv, sys.path[0], sorted(globals()), type(__loader__))
atexit.register(lambda: print(os.getcwd(), pickle.dumps(Net())))
"""


@pytest.mark.parametrize("target", [["sub/train.py"], ["-m", "sub.train"]])
def test_a_script_is_started_as_python_would(target):
    Path("sub").mkdir()
    Path("sub/train.py").write_text(LOOKS_AROUND)
    start = f"from fp16doctor.launch.script import Script; Script({target[-1]!r}, ('a',), {len(target) > 1}).execute()"
    ours, plain = (subprocess.check_output([sys.executable, *words]) for words in (["-c", start], [*target, "a"]))
    assert ours == plain
