"""A video file is replaced only by a whole one."""

import subprocess
import sys

import imageio.v2 as imageio
import numpy as np
import pytest

from rl_bridges.video import check_request, write_video

# A limit on the size of files fails writes as a full disk does, in ffmpeg too.
ON_A_SMALL_DISK = """
import resource, sys, pathlib
from rl_bridges.video import write_video
from tests.test_video_files import noise
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
write_video(pathlib.Path(sys.argv[1]), noise(), 30, None)
"""


def noise():
    return np.random.default_rng(0).integers(0, 255, (12, 32, 32, 3), np.uint8)


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
@pytest.mark.parametrize("room", [lambda size: 10, lambda size: size // 2, lambda size: size - 5])
def test_a_full_disk_is_an_error_and_the_earlier_video_stays(name, room, tmp_path):
    write_video(file := tmp_path / name, noise(), 30, None)
    earlier = file.read_bytes()
    command = [sys.executable, "-B", "-c", ON_A_SMALL_DISK, file, str(room(len(earlier)))]
    result = subprocess.run(command, capture_output=True, text=True)
    assert file.read_bytes() == earlier and list(tmp_path.iterdir()) == [file]
    assert result.returncode == 1 and f"{file} is as it was" in result.stderr


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
@pytest.mark.parametrize(("count", "fps"), [(1, 30), (12, 0.5), (12, 1000 / 3)])
def test_a_tilde_is_the_home_folder(name, count, fps, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    write_video(check_request(f"~/{name}", 1, 1, fps), noise()[:count], fps, None)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "home", tmp_path / "home" / name]
    with imageio.get_reader(tmp_path / "home" / name) as reader:
        assert [frame.shape[:2] for frame in reader] == [(32, 32)] * count


@pytest.mark.parametrize("name", ["folder.mp4", "file/a.mp4", "file/more/a.gif", "a" * 300 + ".gif"], ids=len)
def test_a_destination_that_cannot_be_written_is_refused_with_the_request(name, tmp_path):
    (tmp_path / "folder.mp4").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=name.partition("/")[0]):
        check_request(tmp_path / name, 1, 1, None)


def test_a_disk_that_is_full_already_is_refused_with_the_request(tmp_path):
    script = ON_A_SMALL_DISK.replace("import write_video", "import check_request").replace(
        "write_video(pathlib.Path(sys.argv[1]), noise(), 30,", "check_request(sys.argv[1], 1, 1,"
    )
    command = [sys.executable, "-B", "-c", script, tmp_path / "a.gif", "0"]
    assert f"Cannot write into {tmp_path}" in subprocess.run(command, capture_output=True, text=True).stderr
