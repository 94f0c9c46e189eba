"""Keeps machine code between processes, for models that differ at most in their weights."""

from collections.abc import Callable

from tensorkiln import codegen
from tensorkiln.formats.disk_cache import Entry
from tensorkiln.formats.document import Document
from tensorkiln.targets import Target


def object_code(
    module: str, target: Target, generate: Callable[[str, Target], bytes] = codegen.object_code
) -> bytes:
    """The module's text holds all that the model and our own source put into the code."""
    machine = target.name, target.triple, target.cpu, target.features
    entry = Entry(f"{codegen.llvm_version()}\n{machine}\n{module}".encode())
    if (document := entry.read()) and document.kind == "code":
        return bytes(document.blobs[0])
    code = generate(module, target)
    if entry.make_room(len(code)):
        entry.write(Document("code", None, [memoryview(code)]))
    return code
