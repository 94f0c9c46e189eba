"""Writes the golden files of the current format version. Those that exist are never replaced.

cd tests && python -m formats.make_golden
"""

import runpy
from pathlib import Path

from formats import samples

import tensorkiln as kiln
from tensorkiln.formats.document import VERSION

FOLDER = Path(__file__).parent / "golden"
SUFFIXES = {"msgpack": "kiln", "json": "json"}


def main():
    program = samples.everything()
    executable = kiln.compile(program, target="cpu:x86-64-v3")
    things = {"program": program, "executable": executable, "array": samples.odd_floats()}
    # A kernel keeps its file's name, which this way is a relative one.
    builder, outputs = runpy.run_path("lang/test_operators.py")["summary_model"](offset=0.5)
    things["kernel"] = builder.finish(outputs)
    for kind, thing in things.items():
        for format, suffix in SUFFIXES.items():
            if not (path := FOLDER / f"v{VERSION}-{kind}.{suffix}").exists():
                kiln.save(thing, path, format)


if __name__ == "__main__":
    main()
