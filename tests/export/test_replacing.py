"""An export replaces only an earlier export, and in one step. It needs only the core."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium.spaces import Discrete

from rl_bridges import Codec
from rl_bridges.export.folder import Interface, check_destination, write
from rl_bridges.upgrade.exports import read_export

STORED = Path(__file__).parents[1] / "stored/0.2.0/exports"
NAMES = ["policy.json", "policy.onnx", "scores.onnx"]

# Exports in a forked child, which is stopped at its n-th operation on the folder. n comes on standard input.
INTERRUPTED = """
import errno, itertools, os, signal, sys
from pathlib import Path
from tests.export.test_replacing import export

def stop(event, arguments):
    if event in ("open", "os.rename", "os.remove", "os.mkdir") and str(arguments[0]).startswith(folder):
        if next(count) == int(n):
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, "No space left on device")

for line in sys.stdin:
    folder, how, n, size = line.split("|")
    if not os.fork():
        count = itertools.count()
        sys.addaudithook(stop)
        try:
            export(Path(folder), int(size))
        finally:
            os._exit(next(count) > int(n))
    print(os.wait()[1], flush=True)
"""


def export(folder, size):
    write(folder, Interface(Codec(Discrete(size)), Codec(Discrete(2))), models_of(size))


def models_of(size):
    return {name: f"{name} {size}".encode() * 500 for name in NAMES[1:]}


def size_in(folder):
    interface, models = read_export(folder)
    size = interface.observations.space.n
    assert models == models_of(size)
    return size


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def was_stopped():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED], **pipes) as child:

        def run(*arguments):
            print(*arguments, sep="|", file=child.stdin, flush=True)
            return bool(int(child.stdout.readline()))

        yield run


@pytest.mark.parametrize("how", ["kill", "fail"])
def test_a_folder_opens_as_the_old_or_the_new_export_wherever_one_is_stopped(how, was_stopped, tmp_path):
    states = {}
    for n in itertools.count():
        export(folder := tmp_path / str(n), 3)
        (folder / "notes.txt").write_text("mine")
        if not was_stopped(folder, how, n, 4):
            break
        states[size_in(folder), *sorted(contents(folder))] = folder
    assert {size for size, *_ in states} == {3, 4}
    # The next export is stopped too, and must not lose what the first one left.
    for (size, *_), left in states.items():
        for n in itertools.count():
            folder = shutil.copytree(left, tmp_path / f"{left.name}-{n}")
            if not was_stopped(folder, how, n, 5):
                break
            assert size_in(folder) in (size, 5)
        assert size_in(folder) == 5 and sorted(contents(folder)) == ["notes.txt", *NAMES]


def test_a_first_export_that_is_killed_does_not_block_the_next(was_stopped, tmp_path):
    for n in itertools.takewhile(lambda n: was_stopped(tmp_path / str(n), "kill", n, 3), itertools.count()):
        export(folder := tmp_path / str(n), 4)
        assert size_in(folder) == 4 and sorted(contents(folder)) == NAMES
    assert n > 3


@pytest.mark.parametrize("room", [0, 4000])
def test_a_full_disk_keeps_the_old_export(room, tmp_path):
    export(tmp_path, 3)
    before = contents(tmp_path)
    script = f"""
import pathlib, resource
from tests.export.test_replacing import export
resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
export(pathlib.Path({str(tmp_path)!r}), 4)
"""
    assert (
        "OSError"
        in subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True).stderr
    )
    assert contents(tmp_path) == before


@pytest.mark.parametrize("has_export", [False, True])
@pytest.mark.parametrize("content", [b"", b'{"format": "mine"}', b"\xff\x00"])
@pytest.mark.parametrize("name", NAMES)
def test_the_users_file_of_one_of_our_names_is_refused(name, content, has_export, tmp_path):
    if has_export:
        export(tmp_path, 3)
    (tmp_path / name).write_bytes(content)
    before = contents(tmp_path)
    for attempt in (check_destination, lambda folder: export(folder, 4)):
        with pytest.raises(FileExistsError, match=f"{name} is not part of an earlier export"):
            attempt(tmp_path)
    assert contents(tmp_path) == before


def test_only_an_earlier_exports_pickle_is_removed(tmp_path):
    export(old := shutil.copytree(STORED / "world", tmp_path / "old"), 3)
    assert sorted(contents(old)) == NAMES
    for folder in (old, shutil.copytree(STORED / "world", tmp_path / "edited")):
        (folder / "spaces.pkl").write_bytes(b"mine")
        export(folder, 4)
        assert size_in(folder) == 4 and contents(folder)["spaces.pkl"] == b"mine"


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    export(Path("~/policy"), 3)
    assert size_in(Path("~/policy")) == size_in(tmp_path / "home/policy") == 3
    assert check_destination("~/policy") == tmp_path / "home/policy" and not Path("~").exists()


@pytest.mark.parametrize("name", ["file", "file/policy"])
def test_a_file_is_no_folder(name, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="file"):
        check_destination(tmp_path / name)
