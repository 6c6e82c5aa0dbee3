"""What is held back, what passes through, and how it reaches a script's children."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fp16doctor.launch import landlock
from tests.launch import protected

OLD = "three days of training"
needs_landlock = pytest.mark.skipif(not landlock.version(), reason="needs Linux with Landlock")
CHILD = "open('best.pt', 'w').write('new')"
IS_NEW = "; assert open('best.pt').read() == 'new'"


@pytest.fixture(autouse=True)
def project():
    Path("out").mkdir()
    for name in ("best.pt", "out/model.pt"):
        Path(name).write_text(OLD)


def leaves_no_trace(code, **options):
    before = protected.snapshot()
    done = protected.python("-c", f"import os, sys, subprocess\n{code}", **options)
    assert protected.snapshot() == before
    return done


WAYS = {
    "FileIO": "import io; io.FileIO('best.pt', 'w').write(b'new')" + IS_NEW,
    "posix": "import posix; posix.unlink('best.pt'); assert not os.path.exists('best.pt')",
    "logging": "import logging.handlers as h; h.RotatingFileHandler('best.pt', backupCount=1).doRollover(); "
    f"assert open('best.pt.1').read() == {OLD!r}",
    "mmap": "import mmap; f = open('best.pt', 'r+b'); mmap.mmap(f.fileno(), 0)[:5] = b'seven'; "
    "assert open('best.pt').read().startswith('seven days')",
    "fchmod": "os.fchmod(os.open('best.pt', os.O_RDONLY), 0o400); assert os.stat('best.pt').st_mode & 0o777 == 0o400",
    "archive": "import shutil; shutil.unpack_archive(shutil.make_archive('all', 'gztar', 'out'), 'again'); "
    f"assert open('again/model.pt').read() == {OLD!r}",
    "sqlite": "import sqlite3; sqlite3.connect('runs.db').execute('create table t (x)'); "
    "sqlite3.connect('runs.db').execute('select x from t')",
    "a link from the temporary folder": "import tempfile; link = tempfile.mktemp(); "
    "os.symlink(os.path.abspath('best.pt'), link); open(link, 'w').write('new')" + IS_NEW,
    "a module that it writes": "import importlib.util as u; assert not u.find_spec('made'); "
    "open('made.py', 'w').write('x = 1'); import made",
    "a child": f"subprocess.run([sys.executable, '-c', {CHILD!r}])" + IS_NEW,
    "a child with no environment": f"subprocess.run([sys.executable, '-c', {CHILD!r}], env={{}})" + IS_NEW,
    "an isolated child": f"subprocess.run([sys.executable, '-W', 'ignore', '-I', '-c', {CHILD!r}])" + IS_NEW,
    "a shell's child": f"os.environ['PYTHONPATH'] = 'src'; os.system(sys.executable + ' -c \"' + {CHILD!r} + '\"')"
    + IS_NEW,
    "a script that it writes": f"open('job.py', 'w').write({CHILD!r}); subprocess.run([sys.executable, 'job.py'])"
    + IS_NEW,
    "a child in a new folder": "os.mkdir('new'); subprocess.run([sys.executable, '-c', 'import os; "
    "os.replace(\"../best.pt\", \"kept\")'], cwd='new'); assert os.listdir('new') == ['kept']",
    "a spawned worker": "import multiprocessing as m; m.get_context('spawn').Pool(1).map(os.remove, ['best.pt']); "
    "assert os.listdir() == ['out']",
    "a shell's own PYTHONPATH": f"os.system('PYTHONPATH=. ' + sys.executable + ' -c \"' + {CHILD!r} + '\"')" + IS_NEW,
    "file commands": "assert not os.system('mkdir -p a/b && cp -r out a/b && mv best.pt a && rm -rf out && touch c'); "
    "import glob; assert sorted(glob.glob('**', recursive=True)) == ['a', 'a/b', 'a/b/out', 'a/b/out/model.pt', "
    "'a/best.pt', 'c']",
    "chmod": "assert not os.system('chmod 640 best.pt && chmod -R u+x,g-r .'); "
    "assert os.stat('best.pt').st_mode & 0o777 == 0o700",
    "sqlite by URI": "import sqlite3; sqlite3.connect('file:a.db?mode=rwc', uri=True).execute('create table t (x)'); "
    "sqlite3.Connection('a.db').execute('select x from t')",
    "a word like a file's name": "os.mkdir('log'); assert subprocess.check_output(['echo', 'log']) == b'log\\n'",
    "a program that reads": f"{CHILD}; assert subprocess.check_output(['cat', 'best.pt']) == b'new'",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_write_is_held_back_and_seen_with_no_help_from_the_kernel(way):
    assert leaves_no_trace(WAYS[way]).held_back


NATIVE = """
import safetensors.torch, tokenizers, torch, torch.distributed as dist
x = torch.arange(4.0)
for name in ('best.pt', 'out/größe.pt'):
    torch.save(x, name)
    assert torch.load(name).equal(x)
assert torch.load('best.pt', mmap=True).equal(x)
safetensors.torch.save_file({'x': x}, 'out/model.pt')
assert safetensors.torch.load_file('out/model.pt')['x'].equal(x)
torch.jit.trace(torch.nn.ReLU(), x).save('scripted.pt')
assert torch.jit.load('scripted.pt')(x).equal(x)
torch.from_file('mapped.bin', shared=True, size=4).copy_(x)
assert open('mapped.bin', 'rb').read() == x.numpy().tobytes()
tokenizers.Tokenizer(tokenizers.models.BPE()).save('tokenizer.json')
tokenizers.Tokenizer.from_file('tokenizer.json')
rank = int(os.fork() == 0)
dist.init_process_group('gloo', 'file://' + os.path.abspath('meeting'), rank=rank, world_size=2)
dist.all_reduce(x)
assert x.tolist() == [0, 2, 4, 6]
dist.barrier()
os._exit(0)
"""


def test_native_writers_are_redirected_and_ranks_meet_in_a_file(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    assert {"best.pt", "out/model.pt", "scripted.pt"} <= set(leaves_no_trace(NATIVE, timeout=120).held_back)


@needs_landlock
@pytest.mark.parametrize(
    "line",
    ["echo new > best.pt", "/bin/rm -r out", "/bin/mv best.pt old.pt", "ln -s best.pt new", "truncate -s 0 best.pt"],
)
def test_another_programs_write_is_denied(line):
    leaves_no_trace(f"assert os.system({line!r})", landlock=True)


@pytest.mark.parametrize("with_landlock", [False, True])
def test_allowed_paths_and_caches_are_really_written(monkeypatch, with_landlock):
    monkeypatch.setenv("HF_HOME", str(Path("hf").absolute()))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    code = (
        "import os, shutil; shutil.rmtree('out'); os.mkdir('out'); os.mkdir('data'); os.system('echo new > data/a')\n"
        "for name in 'out/a', 'results.csv', 'draft', 'other.txt', 'hf/hub/model', 'hf/token', '/dev/null':\n"
        "    open(name, 'w').write('new')\n"
        "os.replace('draft', 'best.pt')"
    )
    done = protected.python(
        "-c", code, allowed=["out", "data", "results.csv", "best.pt", "unused"], landlock=with_landlock
    )
    written = {str(path): path.read_text().strip() for path in Path().rglob("*") if path.is_file()}
    assert written == dict.fromkeys(["out/a", "data/a", "results.csv", "best.pt", "hf/hub/model"], "new")
    assert (done.held_back, Path("unused").exists()) == (["hf/token", "other.txt"], False)


@pytest.mark.parametrize("with_landlock", [False, True])
def test_an_allowed_path_is_missing_until_the_script_makes_it_a_file_or_a_folder(with_landlock):
    code = (
        "import os, sqlite3; assert sorted(os.listdir()) == ['best.pt', 'out'] and not os.path.exists('LOG')\n"
        "os.mkdir('run.a'); open('run.a/x', 'w').write('new'); open('LOG', 'w').write('new')\n"
        "os.system('echo new > shell.log'); sqlite3.connect('a.db').execute('create table t (x)')"
    )
    done = protected.python("-c", code, allowed=["LOG", "run.a", "shell.log", "a.db", "no.txt"], landlock=with_landlock)
    assert [Path(name).read_text().strip() for name in ("LOG", "run.a/x", "shell.log")] == ["new"] * 3
    assert (done.held_back, Path("a.db").stat().st_size > 0, Path("no.txt").exists()) == ([], True, False)


@pytest.mark.parametrize("move", ["shutil.move('out', 'out.bak')", "os.rename('out/model.pt', 'model.bak')"])
def test_an_allowed_file_is_never_moved_to_where_it_would_be_lost(move):
    os.utime("out/model.pt", (0, 0))
    code = f"import shutil\ntry: {move}\nexcept RuntimeError as error: print(error)"
    assert "Pass --allow-writes for both" in leaves_no_trace(code, allowed=["out"]).stdout


@pytest.mark.parametrize("cache", [".", "out"])
def test_a_cache_that_holds_the_users_work_opens_nothing(monkeypatch, cache):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path(cache).absolute()))
    leaves_no_trace("os.remove('out/model.pt')")


def test_the_temporary_folder_is_the_scripts_own_and_goes_away():
    done = leaves_no_trace("import tempfile; print(tempfile.mkdtemp()); os.chmod(tempfile.mkdtemp(), 0)")
    folder = Path(done.stdout.strip())
    assert (folder.is_relative_to(Path(tempfile.gettempdir()).resolve()), folder.parents[1].exists()) == (True, False)


def test_moving_a_large_file_copies_nothing():
    code = "os.rename('out', 'old'); os.rename('old/model.pt', 'kept.pt'); print(os.stat('kept.pt').st_ino)"
    assert int(leaves_no_trace(code).stdout) == Path("out/model.pt").stat().st_ino


def test_a_pythons_own_sitecustomize_still_runs(monkeypatch):
    Path("out/sitecustomize.py").write_text("print('theirs')")
    monkeypatch.setenv("PYTHONPATH", str(Path("out").absolute()))
    assert leaves_no_trace("").stdout == "theirs\n"


UPLOADS = """
import http.server, threading
requests = []
class Hub(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        requests.append(self.path)
        self.send_error(400)
    do_PUT = do_DELETE = do_GET = do_POST
server = http.server.HTTPServer(('127.0.0.1', 0), Hub)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ.update(HF_ENDPOINT=f'http://127.0.0.1:{server.server_port}', HF_HUB_OFFLINE='0', NO_PROXY='127.0.0.1')
import huggingface_hub as hub
repo = hub.create_repo('me/model').repo_id
hub.HfApi().upload_folder(repo_id=repo, folder_path='out', run_as_future=True).result()
hub.upload_file(path_or_fileobj='best.pt', path_in_repo='best.pt', repo_id=repo)
hub.delete_repo(repo)
print(repo, requests, os.environ['WANDB_MODE'])
"""


def test_nothing_is_sent_to_the_hub():
    with pytest.raises(subprocess.CalledProcessError):
        subprocess.run([sys.executable, "-c", "import os" + UPLOADS], env=os.environ, capture_output=True, check=True)
    assert leaves_no_trace(UPLOADS).stdout == "me/model [] disabled\n"
