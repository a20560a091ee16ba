"""Reads and changes files of the image, which the kernel serves in place until they are written."""

import mmap
import os
import shutil
import subprocess
import sysconfig
import time
from pathlib import Path

LIBRARY = Path(sysconfig.get_path("stdlib"))
PAGE = mmap.PAGESIZE


def from_disk(path):
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", 0) as file:
        buffer = mmap.mmap(-1, (path.stat().st_size // PAGE + 1) * PAGE)
        return buffer[: file.readinto(buffer)]


def mapped(path, flags=mmap.MAP_SHARED, prot=mmap.PROT_READ):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, flags, prot)


def forget_inodes():
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


def every_way_of_reading_gives_what_the_disk_has():
    for path in [Path("/usr/bin/git"), LIBRARY / "pydoc.py", LIBRARY / "this.py"]:
        contents = from_disk(path)
        assert path.read_bytes() == contents == mapped(path)[:]
        assert Path(shutil.copy(path, "/tmp/copy")).read_bytes() == contents
        with open(path, "rb", 0) as file:
            for start in [1, PAGE - 1, PAGE, len(contents) - 1, len(contents), 1 << 45]:
                assert (
                    os.pread(file.fileno(), 3 * PAGE, start)
                    == contents[start:][: 3 * PAGE]
                )


def a_write_shows_in_whatever_had_the_file_before():
    path = LIBRARY / "turtle.py"
    old = from_disk(path)
    os.link(path, "/root/link")
    shared = mapped(path)
    private = mapped(path, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE)
    private[:3] = b"own"
    assert shared[:] == old and private[PAGE:] == old[PAGE:]
    with open(path, "rb", 0) as reader, open("/root/link", "r+b", 0) as writer:
        writer.write(b"new")
        mmap.mmap(writer.fileno(), 0)[PAGE : PAGE + 3] = b"map"
        new = b"new" + old[3:PAGE] + b"map" + old[PAGE + 3 :]
        assert reader.read() == shared[:] == new
        assert private[:] == b"own" + new[3:]
    shared.close()
    private.close()
    forget_inodes()
    assert path.read_bytes() == mapped(path)[:] == from_disk(path) == new


def a_truncated_file_has_nothing_of_its_old_end():
    path = LIBRARY / "tarfile.py"
    old = from_disk(path)
    os.truncate(path, 10)
    os.truncate(path, len(old))
    forget_inodes()
    assert path.read_bytes() == old[:10].ljust(len(old), b"\0")


def a_file_in_the_place_of_a_deleted_one_is_its_own():
    folder = LIBRARY / "email"
    sizes = {path: path.stat().st_size for path in folder.glob("*.py")}
    for path in sizes:
        path.unlink()
    forget_inodes()
    for path, size in sizes.items():
        path.write_bytes(b"x" * size)
    forget_inodes()
    assert all(path.read_bytes() == b"x" * size for path, size in sizes.items())


def folders_move_and_files_take_attributes():
    old = from_disk(LIBRARY / "logging/handlers.py")
    path = (LIBRARY / "logging").rename("/root/moved") / "handlers.py"
    os.setxattr(path, "user.note", b"kept")
    path.chmod(0o600)
    forget_inodes()
    assert (path.read_bytes(), os.getxattr(path, "user.note")) == (old, b"kept")


def a_debugger_reads_a_programs_code_and_changes_only_that_copy():
    program = Path("/usr/bin/sleep")
    old = from_disk(program)
    child = subprocess.Popen([program, "9999"])
    while "nanosleep" not in Path(f"/proc/{child.pid}/wchan").read_text():
        time.sleep(0.01)
    start = int(Path(f"/proc/{child.pid}/maps").read_text().split("-")[0], 16)
    with open(f"/proc/{child.pid}/mem", "r+b", 0) as memory:
        assert os.pread(memory.fileno(), PAGE, start) == old[:PAGE]
        os.pwrite(memory.fileno(), b"!", start)
        assert os.pread(memory.fileno(), PAGE, start) == b"!" + old[1:PAGE]
    child.kill()
    assert program.read_bytes() == old


def a_mapping_can_be_written_straight_to_the_disk():
    path = LIBRARY / "argparse.py"
    with open(
        os.open("/root/direct", os.O_CREAT | os.O_WRONLY | os.O_DIRECT), "wb", 0
    ) as file:
        file.write(memoryview(mapped(path))[: 8 * PAGE])
    assert Path("/root/direct").read_bytes() == from_disk(path)[: 8 * PAGE]


every_way_of_reading_gives_what_the_disk_has()
a_write_shows_in_whatever_had_the_file_before()
a_truncated_file_has_nothing_of_its_old_end()
a_file_in_the_place_of_a_deleted_one_is_its_own()
folders_move_and_files_take_attributes()
a_debugger_reads_a_programs_code_and_changes_only_that_copy()
a_mapping_can_be_written_straight_to_the_disk()
print("all as before")
