"""The binary format: a header, a MessagePack manifest, aligned blobs, and checksums of them all."""

import mmap
import struct
from collections.abc import Iterable, Iterator

import msgspec
import xxhash

from tensorkiln.errors import FormatError
from tensorkiln.formats.document import ALIGNMENT, VERSION, Document, check_version, decoding
from tensorkiln.formats.hashing import CHUNK_BYTES, DIGEST_BYTES, chunk_digests

MAGIC = b"\x89KILN\r\n\x1a"  # as in PNG, a transfer that treats the file as text spoils it

# The magic, the version, the manifest's length, and the length of all that comes before the
# checksums. Every version starts with these and their own checksum.
_FIELDS = struct.Struct("<8sQQQ")
HEADER_BYTES = _FIELDS.size + DIGEST_BYTES

PAGE = 4096
MIN_BYTES_FOR_A_PAGE = 16 * PAGE  # so that the padding is never much of a blob


def encode(document: Document) -> Iterator[bytes | memoryview]:
    """The file, in pieces. No blob is copied."""
    spans, end = [], 0
    for blob in document.blobs:
        start = _round_up(end, _alignment(len(blob)))
        spans.append((start, len(blob)))
        end = start + len(blob)
    manifest = msgspec.msgpack.encode(
        {"kind": document.kind, "blobs": spans, "content": document.content}
    )
    origin = _origin(len(manifest), spans)
    pieces: list[bytes | memoryview] = [header(VERSION, len(manifest), origin + end), manifest]
    position = HEADER_BYTES + len(manifest)
    for (start, length), blob in zip(spans, document.blobs, strict=True):
        pieces += [bytes(origin + start - position), blob]
        position = origin + start + length
    pieces.append(bytes(origin + end - position))
    return _with_checksums(pieces)


def header(version: int, manifest_bytes: int, body_bytes: int) -> bytes:
    fields = _FIELDS.pack(MAGIC, version, manifest_bytes, body_bytes)
    return fields + xxhash.xxh3_128_digest(fields)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _alignment(length: int) -> int:
    return PAGE if length >= MIN_BYTES_FOR_A_PAGE else ALIGNMENT


def _origin(manifest_bytes: int, spans: list[tuple[int, int]]) -> int:
    """Where the blobs' offsets count from."""
    longest = max((length for _, length in spans), default=0)
    return _round_up(HEADER_BYTES + manifest_bytes, _alignment(longest))


def _with_checksums(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    digests, hasher, room = [], xxhash.xxh3_128(), CHUNK_BYTES
    for piece in (memoryview(whole) for whole in pieces):
        while piece:
            if not room:
                digests.append(hasher.digest())
                hasher, room = xxhash.xxh3_128(), CHUNK_BYTES
            part, piece = piece[:room], piece[room:]
            hasher.update(part)
            room -= len(part)
            yield part
    yield b"".join([*digests, hasher.digest()])


def is_binary(start: bytes) -> bool:
    """Whether a file that starts so is ours, even if it is cut short or its magic is damaged."""
    if len(start) < HEADER_BYTES:
        return bool(start) and MAGIC.startswith(start[: len(MAGIC)])
    checksum = header(*_FIELDS.unpack_from(start)[1:])[_FIELDS.size :]
    return start.startswith(MAGIC) or start[_FIELDS.size : HEADER_BYTES] == checksum


def decode(memory: mmap.mmap | memoryview, name: str) -> Document:
    """Every byte is checked first. The blobs are views of `memory`."""
    data = memoryview(memory)
    manifest_bytes, body_bytes = _checked_lengths(data, name)
    for number, digest in enumerate(chunk_digests(data[:body_bytes])):
        if data[body_bytes + number * DIGEST_BYTES :][:DIGEST_BYTES] != digest:
            first, end = number * CHUNK_BYTES, min((number + 1) * CHUNK_BYTES, body_bytes)
            raise FormatError(
                f"{name} is damaged: bytes {first} to {end} don't match their checksum"
            )
    with decoding(name):
        manifest = msgspec.msgpack.decode(data[HEADER_BYTES:][:manifest_bytes])
        area = data[_origin(manifest_bytes, manifest["blobs"]) : body_bytes]
        for start, length in manifest["blobs"]:
            if start % ALIGNMENT or not 0 <= start <= start + length <= len(area):
                raise ValueError(f"there can't be a blob of {length} bytes at {start}")
        blobs = [area[start : start + length] for start, length in manifest["blobs"]]
        return Document(manifest["kind"], manifest["content"], blobs)


def _checked_lengths(data: memoryview, name: str) -> tuple[int, int]:
    if len(data) < HEADER_BYTES:
        raise FormatError(f"{name} is truncated: it stops after {len(data)} bytes, in its header")
    _, version, manifest_bytes, body_bytes = _FIELDS.unpack_from(data)
    if data[:HEADER_BYTES] != header(version, manifest_bytes, body_bytes):
        claim = f", and claims the newer format version {version}" if version > VERSION else ""
        raise FormatError(f"{name} is damaged: its header doesn't match its checksum{claim}")
    check_version(version, name)
    size = body_bytes + DIGEST_BYTES * -(-body_bytes // CHUNK_BYTES)
    if len(data) < size:
        raise FormatError(f"{name} is truncated: it has {len(data)} of its {size} bytes")
    if len(data) > size:
        raise FormatError(f"{name} is damaged: {len(data) - size} bytes follow its end")
    return manifest_bytes, body_bytes
