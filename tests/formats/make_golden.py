"""Writes the golden files of the current format version. Those that exist are never replaced.

cd tests && python -m formats.make_golden
"""

import lzma
import runpy
from pathlib import Path

import numpy as np
from formats import golden_models, samples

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
    for name in golden_models.STORED[VERSION]:
        make, kinds = golden_models.MODELS[name]
        if not (FOLDER / f"v{VERSION}-{name}.npz").exists():
            write_with_answers(f"v{VERSION}-{name}", *make(), kinds)


def write_with_answers(stem, program, inputs, kinds):
    """The files are compressed, because only large weights are packed in their narrow dtypes."""
    things = {"program": program, "executable": kiln.compile(program, target="cpu:x86-64-v3")}
    for kind in kinds:
        data = lzma.compress(kiln.save_buffer(things[kind]))
        (FOLDER / f"{stem}-{kind}.kiln.xz").write_bytes(data)
    arrays = {f"in.{name}": x.astype(str) if x.dtype == object else x for name, x in inputs.items()}
    arrays |= {f"out.{name}": y for name, y in things["executable"].run(inputs).items()}
    np.savez_compressed(FOLDER / f"{stem}.npz", **arrays)


if __name__ == "__main__":
    main()
