"""The compiled part of an executable. Only the release that wrote it can read it.

Its stamp, which every release can read, says which that was, and what processor the code needs.
"""

import os
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from tensorkiln import signature
from tensorkiln.abi import Alias
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats import plain_data
from tensorkiln.formats.array_blobs import WEIGHTS
from tensorkiln.formats.document import Document
from tensorkiln.runtime import image as images
from tensorkiln.runtime.cpuid import feature_words
from tensorkiln.runtime.host_target import is_native, why_not_like, why_not_runnable
from tensorkiln.runtime.image import Encoded, Image
from tensorkiln.symbolic import Atom, Call, Condition
from tensorkiln.targets import Target, wants_bounds_checks

_CLASSES: tuple[Any, ...] = (
    *(Alias, Target, Condition, signature.Port, signature.Slot, signature.Interface),
    *(images.LaunchInfo, images.Unmet, images.TooLarge, images.Delivery, images.HostCall),
    images.DeviceCode,
)
RECORDS = {kind: list(kind.__annotations__) for kind in _CLASSES}

_STORED_APART = ("weights", "program")


@cache
def release() -> str:
    """A hash of our own source, which also fixes the version of LLVM that it compiles with."""
    hasher, root = xxhash.xxh3_128(), Path(__file__).parents[1]
    # An installation may have only bytecode.
    suffix = os.path.splitext(__file__)[1]
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(suffix)):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                hasher.update(name.encode() + file.read())
    return hasher.hexdigest()


def encode_image(image: Image) -> Document:
    """The blobs are the weights, the graph's other constants, and last of all the compiled part."""
    program, host = portable_part(image), image.host
    names = (name for name in image.__struct_fields__ if name not in _STORED_APART)
    compiled = _Writer(RECORDS).encode({name: getattr(image, name) for name in names})
    stamp = {
        "release": release(),
        "is_checked": image.is_checked,
        "target": image.target.name,
        "triple": host.triple,
        "cpu": host.cpu,
        "features": host.features,
        "feature_words": list(feature_words()) if is_native(host.name) else [],
    }
    blobs = [*program.blobs, memoryview(msgspec.msgpack.encode(tuple(compiled)))]
    return Document("executable", {"stamp": stamp, "program": program.tree}, blobs)


def portable_part(image: Image) -> Encoded:
    if isinstance(image.program, str):
        raise UnsupportedError(image.program)
    return image.program


def decode_portable_part(document: Document) -> Encoded:
    return Encoded(document.content["program"], document.blobs[:-1])


def why_not_suited(document: Document) -> str | None:
    """What keeps this process from using the document's code, if anything does."""
    stamp = document.content["stamp"]
    if stamp["release"] != release():
        return "another release of tensorkiln compiled it"
    if wants_bounds_checks() and not stamp["is_checked"]:
        return "it was compiled without KILN_CHECKED"
    names = (stamp[key] for key in ("target", "triple", "cpu", "features"))
    target = Target(*names, vector_bytes=0, vector_registers=0)  # type: ignore[misc]
    if is_native(target.name):
        return why_not_like(target, stamp["feature_words"])
    return why_not_runnable(target)


def decode_image(document: Document) -> Image:
    tree, blobs = msgspec.msgpack.decode(document.blobs[-1])
    fields = _Reader(RECORDS, Encoded(tree, [memoryview(blob) for blob in blobs])).decode()
    return Image(**fields, weights=document.blobs[WEIGHTS], program=decode_portable_part(document))


class _Writer(plain_data.Writer):
    """A function of sizes is kept just as it is, since simplifying it again would take time."""

    def describe_atom(self, atom: Atom) -> dict[str, Any]:
        if isinstance(atom, Call):
            return {"call": self.write((atom.function, atom.left, atom.right, atom.bounds))}
        return super().describe_atom(atom)


class _Reader(plain_data.Reader):
    def read_other(self, tag: str, body: Any) -> Any:
        return Call(*self.read(body)) if tag == "call" else super().read_other(tag, body)
