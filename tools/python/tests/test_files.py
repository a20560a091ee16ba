"""Files and folders, in and out."""

import io
import os
import random
import tarfile
from contextlib import suppress

import pytest

from coppice_vm import CoppiceError, GuestFailed, NotFound, TooLarge
from coppice_vm._archive import unpack
from coppice_vm._selection import Filter
from coppice_vm._waiting import block


def listing(folder):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        status = path.stat()
        return path.is_file() and (path.read_bytes(), status.st_mode, int(status.st_mtime))

    return {path.relative_to(folder): describe(path) for path in folder.rglob("*")}


def test_a_file_comes_back_as_it_was_written(box):
    path, text = "/tmp/a b&c=d+%41#/-é\n", "\ufeffone\r\ntwo\0"
    box.write_file(path, text, mode=0o750)
    assert box.read_text(path) == text
    assert box.run(["stat", "-c", "%a", path]).stdout == "750\n"
    box.write_file("empty", b"")
    assert box.read_file("/root/empty") == b""


def test_file_errors_are_pythons_own_too(box):
    with pytest.raises(FileNotFoundError, match="absent"):
        box.read_file("/absent")
    with pytest.raises(IsADirectoryError):
        box.read_file("/etc")
    with pytest.raises(PermissionError):
        box.write_file("/etc/new", bytes(1 << 20), user="user")
    with pytest.raises(TooLarge):
        box.read_file("/etc/passwd", limit=10)
    box.delete()
    with pytest.raises(NotFound) as raised:
        box.read_file("/etc/passwd")
    assert not isinstance(raised.value, FileNotFoundError)


def test_a_folder_comes_back_as_it_went(box, tmp_path):
    source = tmp_path / "source"
    deep = source.joinpath("a b", "é" * 90, os.fsdecode(b"not \xff utf-8"))
    deep.mkdir(parents=True)
    deep.joinpath("big").write_bytes(random.Random(1).randbytes((1 << 20) + 1))
    source.joinpath("empty folder").mkdir()
    source.joinpath("empty").touch()
    source.joinpath("run").write_text("#!/bin/sh\necho ran")
    source.joinpath("run").chmod(0o700)
    os.utime(source / "run", (1e9, 1e9))
    source.joinpath("link").symlink_to("./nowhere/" * 20)
    expected = listing(source)
    os.mkfifo(source / "pipe")

    box.upload(source, "/srv/copy")
    assert box.run("/srv/copy/run").stdout == "ran\n"
    box.download("/srv/copy", tmp_path / "new/back")
    assert listing(tmp_path / "new/back") == expected

    box.upload(source / "run", "/srv/alone")
    box.download("/srv/alone", tmp_path / "alone")
    assert tmp_path.joinpath("alone").stat().st_mode & 0o777 == 0o700
    assert tmp_path.joinpath("alone").read_text() == "#!/bin/sh\necho ran"


def test_a_download_that_is_cut_short_leaves_the_old_file(box, tmp_path):
    tmp_path.joinpath("old").write_text("old")
    box.run("truncate -s 8M big", check=True)
    with pytest.raises(TooLarge):
        box.download("big", tmp_path / "old", limit=1 << 20)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_link_from_one_download_is_not_followed_by_the_next(box, tmp_path):
    tmp_path.joinpath("outside").mkdir()
    box.run(["sh", "-c", 'mkdir -p a b/x; ln -s "$0" a/x; touch b/x/f', tmp_path / "outside"])
    box.download("a", tmp_path / "out")
    for path, destination in [("b", "out"), ("b/x", "out/x")]:
        with pytest.raises(NotADirectoryError):
            box.download(path, tmp_path / destination)
    assert not list(tmp_path.joinpath("outside").iterdir())


def archive(*entries):
    """Each entry is a name, and then what differs from an empty file's header."""
    out = io.BytesIO()
    for name, fields in entries:
        header = tarfile.TarInfo(name)
        for field, value in fields.items():
            setattr(header, field, value)
        out.write(header.tobuf(tarfile.GNU_FORMAT))
    return out.getvalue() + bytes(1024)


def unpack_bytes(data, destination, step=700):
    async def pieces():
        for start in range(0, len(data), step):
            yield data[start : start + step]

    block(unpack(pieces(), str(destination), Filter("", [], False), None))


FOLDER = {"type": tarfile.DIRTYPE}


@pytest.mark.parametrize(
    "entries",
    [
        [],
        [("top", FOLDER), ("top/../escaped", {})],
        [("../escaped", {})],
        [("/escaped", {})],
        [("top", {"type": tarfile.SYMTYPE, "linkname": ".."})],
        [("top", FOLDER), ("top/hard", {"type": tarfile.LNKTYPE, "linkname": "../victim"})],
        [("top", FOLDER), ("top/pipe", {"type": tarfile.FIFOTYPE})],
        [("top", FOLDER), ("top/" + "d/" * 300, FOLDER)],
        [("top", {"type": tarfile.GNUTYPE_LONGNAME, "size": 1 << 60})],
        [("top", {"type": tarfile.XHDTYPE, "size": 1 << 60})],
        [("top", {"size": 1 << 60})],
    ],
)
def test_an_archive_that_no_honest_guest_sends_is_refused(entries, tmp_path):
    with pytest.raises(GuestFailed, match="the guest's archive"):
        unpack_bytes(archive(*entries), tmp_path / "out")
    assert not [path for path in tmp_path.rglob("*") if path != tmp_path / "out"]


def test_a_download_is_never_setuid(tmp_path):
    unpack_bytes(archive(("top", {"mode": 0o7755, "mtime": 1 << 80})), tmp_path / "out")
    assert tmp_path.joinpath("out").stat().st_mode & 0o7100 == 0o100


def test_no_archive_writes_outside_its_destination(tmp_path):
    outside, rng = tmp_path / "outside", random.Random(1)
    outside.mkdir()
    outside.joinpath("a").write_text("untouched")
    before, whole = listing(outside), 0
    kinds = [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE]
    targets = [str(outside), f"{outside}/a", "..", "../../outside"]
    for turn in range(400):
        entries = [("top", FOLDER)]
        for _ in range(rng.randint(1, 4)):
            steps = rng.choices(["a", "b", "..", "outside"], [9, 3, 1, 1], k=rng.randint(1, 2))
            fields = {"type": rng.choice(kinds), "linkname": rng.choice(targets)}
            entries.append(("/".join(["top", *steps]), fields))
        data = bytearray(archive(*entries))
        if turn % 4 == 0:
            data[rng.randrange(len(data))] = rng.randrange(256)
        with suppress(CoppiceError, OSError):
            unpack_bytes(data, tmp_path / str(turn) / "out", rng.randint(1, 2000))
            whole += 1
        assert [path.name for path in tmp_path.glob(f"{turn}/*")] in ([], ["out"])
    assert whole > 20 and listing(outside) == before


def test_a_download_that_fails_late_is_an_error(box, tmp_path):
    # A tmpfs lists the oldest or the newest first, so either way a large file leads.
    box.run(
        "mkdir /dev/shm/d; cd /dev/shm/d; truncate -s 2M a; install -m 0 a b; cp a c", check=True
    )
    with pytest.raises(GuestFailed, match="cut short"):
        box.download("/dev/shm/d", tmp_path / "d", user="user")
