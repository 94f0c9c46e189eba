import os
import subprocess
import sys

import pytest

from tensorkiln.formats import disk_cache
from tensorkiln.formats.document import Document

WRITER = """
import sys
from tensorkiln.formats import disk_cache
from tensorkiln.formats import document
for n in range(400):
    entry = disk_cache.Entry(f"{sys.argv[1]} {n}".encode())
    entry.write(document.Document("code", None, [memoryview(bytes(1000))]))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE", str(tmp_path))
    for n in range(200):
        (tmp_path / f"{n:032x}.kiln").write_bytes(bytes(1000))
        os.utime(tmp_path / f"{n:032x}.kiln", (n, n))
    return tmp_path


@pytest.fixture
def listings(monkeypatch):
    calls, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: calls.append(path) or scandir(path))
    return calls


def write(name):
    entry = disk_cache.Entry(str(name).encode())
    entry.write(Document("code", None, [memoryview(bytes(1000))]))
    return entry.path


def used(folder):
    return sum(path.stat().st_size for path in folder.glob("*.kiln"))


def test_a_large_folder_is_listed_once(folder, listings):
    write("first")
    listings.clear()
    assert all(write(n).exists() for n in range(20))
    assert not listings


def test_a_full_folder_is_seldom_listed_and_loses_its_oldest(folder, listings, monkeypatch):
    limit = 200 * write("first").stat().st_size
    monkeypatch.setenv("KILN_CACHE_BYTES", str(limit))
    made = 0
    for n in range(300):
        listings.clear()
        newest = write(n)
        made += len(listings)
        assert used(folder) <= limit
    assert 0 < made <= 300 // 20
    assert newest.exists() and not (folder / f"{0:032x}.kiln").exists()


@pytest.mark.parametrize("content", [b"", b"-1", b"\xff" * 99, b"9" * 99])
def test_a_damaged_ledger_is_made_again(folder, content):
    (folder / disk_cache.LEDGER).write_bytes(content)
    write("first")
    assert int((folder / disk_cache.LEDGER).read_bytes()) == used(folder)


def test_processes_hold_the_limit_together(folder, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_BYTES", "300000")
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, name]) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert 200_000 < used(folder) <= int((folder / disk_cache.LEDGER).read_bytes()) <= 300_000
