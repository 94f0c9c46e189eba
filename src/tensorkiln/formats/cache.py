"""A folder of documents that processes share. A cache that fails is only slower, never an error.

An entry appears whole or not at all, and one that is removed stays valid for whoever has it mapped,
so no process ever needs a lock.
"""

import contextlib
import os
import re
from pathlib import Path

import xxhash

from tensorkiln.errors import FormatError
from tensorkiln.formats import binary, files
from tensorkiln.formats.document import Document

DEFAULT_MOST_BYTES = 4 << 30

# The folder may be one that has the user's own files too.
_OUR_NAMES = re.compile(rf"[0-9a-f]{{32}}\.kiln|\.[0-9a-f]{{32}}\{files.DRAFT_SUFFIX}")


class Entry:
    """The place for whatever follows from a `description`."""

    def __init__(self, description: bytes) -> None:
        self.path = _folder().absolute() / f"{xxhash.xxh3_128_hexdigest(description)}.kiln"
        limit = os.environ.get("KILN_CACHE_BYTES", "")
        self._most_bytes = int(limit) if limit.isdecimal() else DEFAULT_MOST_BYTES

    def read(self) -> Document | None:
        try:
            document = files.read_file(self.path)
        except FormatError:
            return None  # a damaged one is about to be replaced
        with contextlib.suppress(OSError):
            os.utime(self.path)
        return document

    def make_room(self, size: int) -> bool:
        """Whether an entry that large is welcome: it may take half of the limit, or of the disk."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            disk = os.statvfs(self.path.parent)
        except OSError:
            return False
        return 2 * size <= min(self._most_bytes, disk.f_bavail * disk.f_frsize)

    def write(self, document: Document) -> None:
        """The folder isn't made here, in case it has been removed since `make_room`."""
        with contextlib.suppress(OSError):
            files.write_file(self.path, binary.encode(document), durable=False)
            self._trim()

    def _trim(self) -> None:
        """Remove the entries that have gone unused the longest."""
        entries = []
        for path in self.path.parent.iterdir():
            if _OUR_NAMES.fullmatch(path.name):
                with contextlib.suppress(OSError):  # another process may be trimming too
                    entries.append((path.stat(), path))
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += status.st_size
            if total > self._most_bytes:
                path.unlink(missing_ok=True)


def _folder() -> Path:
    if chosen := os.environ.get("KILN_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("tensorkiln")
