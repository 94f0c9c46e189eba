"""Keeps machine code between processes. A cache that fails is only slower, never an error."""

import contextlib
import os
import tempfile
from pathlib import Path

import platformdirs
import xxhash

from tensorkiln import codegen
from tensorkiln.targets import Target

MOST_BYTES = 256 << 20
CHECKSUM_BYTES = 16


def object_code(module: str, target: Target) -> bytes:
    """The module's text holds all that the model and our own source put into the code."""
    key = xxhash.xxh3_128_hexdigest(f"{codegen.llvm_version()}\n{target}\n{module}".encode())
    path = _folder() / f"{key}.code"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        checksum, code = entry[:CHECKSUM_BYTES], entry[CHECKSUM_BYTES:]
        if checksum == xxhash.xxh3_128_digest(code):
            with contextlib.suppress(OSError):
                path.touch()
            return code
    code = codegen.object_code(module, target)
    with contextlib.suppress(OSError):
        _write(path, xxhash.xxh3_128_digest(code) + code)
        _trim(path.parent)
    return code


def _folder() -> Path:
    chosen = os.environ.get("KILN_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("tensorkiln")


def _write(path: Path, content: bytes) -> None:
    """Other processes see the whole entry or none of it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".code", delete=False) as draft:
        draft.write(content)
    os.replace(draft.name, path)


def _trim(folder: Path) -> None:
    """Remove the entries that have gone unused the longest."""
    entries = [(path.stat(), path) for path in folder.glob("*.code")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink()
