"""Does a list of file operations in the current folder, and gives what each one returned or raised."""

import errno
import glob
import json
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path

ROOT = os.getcwd()


def write(path, mode, text):
    with open(path, mode) as file:
        return file.write(text)


def patch(path, text):
    with open(path, "r+") as file:
        file.seek(1)
        file.write(text)
        file.seek(0)
        return file.read()


def status(path, follow):
    found = os.stat(path, follow_symlinks=follow)
    return stat.filemode(found.st_mode), stat.S_ISREG(found.st_mode) and found.st_size, found.st_mtime == 86400


def replace_whole(path, text, beside):
    handle, draft = tempfile.mkstemp(dir=ROOT if beside else None)
    os.write(handle, text.encode())
    os.close(handle)
    try:
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def through_the_temporary_folder(path):
    with tempfile.TemporaryDirectory() as folder:
        os.rename(path, f"{folder}/moved")
        os.rename(f"{folder}/moved", path)


def in_folder(folder, name, text):
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644, dir_fd=handle)
        os.write(file, text.encode())
        os.close(file)
        return sorted(os.listdir(handle))
    finally:
        os.close(handle)


def visit(folder, name, text):
    os.chdir(folder)
    try:
        return os.path.relpath(os.getcwd(), ROOT), write(name, "a", text), sorted(os.listdir()), os.path.isdir("../d")
    finally:
        os.chdir(ROOT)


def tree(folder="."):
    found = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                found[entry.name] = ["link", os.readlink(entry)]
            elif entry.is_dir():
                found[entry.name] = [status(entry, False)[0], tree(entry.path)]
            else:
                found[entry.name] = [status(entry, False), Path(entry).read_text()]
    return found


OPERATIONS = {
    "write": write,
    "patch": patch,
    "read": lambda path: Path(path).read_text(),
    "status": status,
    "truncate": lambda path: os.truncate(path, 2),
    "touch": lambda path: Path(path).touch(),
    "chmod": lambda path: os.chmod(path, 0o750),
    "utime": lambda path: os.utime(path, (86400, 86400)),
    "remove": os.remove,
    "mkdir": os.mkdir,
    "makedirs": lambda path: os.makedirs(path, exist_ok=True),
    "rmdir": os.rmdir,
    "rmtree": shutil.rmtree,
    "listdir": lambda path: sorted(os.listdir(path)),
    "glob": lambda path: sorted(glob.glob(f"{path}/*/*")),
    "realpath": lambda path: os.path.relpath(os.path.realpath(path), ROOT),
    "readlink": os.readlink,
    "rename": os.rename,
    "copy": shutil.copy2,
    "symlink": os.symlink,
    "link": os.link,
    "replace_whole": replace_whole,
    "through_the_temporary_folder": through_the_temporary_folder,
    "in_folder": in_folder,
    "visit": visit,
}


def outcome(name, *arguments):
    try:
        return OPERATIONS[name](*arguments)
    except OSError as error:
        return errno.errorcode.get(error.errno, type(error).__name__)


def in_another_process(operation):
    reading, writing = os.pipe()
    if not os.fork():
        os.write(writing, json.dumps(outcome(*operation)).encode())
        os._exit(0)
    os.close(writing)
    os.wait()
    with open(reading) as result:
        return json.load(result)


def run(folder, operations):
    """Every third operation is a child's, so each process must see what the others have done."""
    global ROOT
    os.chdir(folder)
    ROOT = os.getcwd()
    results = [in_another_process(one) if index % 3 == 2 else outcome(*one) for index, one in enumerate(operations)]
    return {"results": results, "tree": tree()}


if __name__ == "__main__":
    print(json.dumps([run(folder, operations) for folder, operations in json.load(sys.stdin).items()]))
