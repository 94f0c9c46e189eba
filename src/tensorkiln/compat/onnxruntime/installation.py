"""Puts the stand-in in ONNX Runtime's place, in this process and in those that it starts.

The folder `importable` has a module and a distribution's metadata, both named `onnxruntime`. At the
front of the module search path they hide the real ones, so nothing has to be written to disk.
"""

import importlib
import os
import sys
import warnings

from tensorkiln.compat import IMPORTABLE, search_path_with_stand_in

NAME = "onnxruntime"


def install() -> None:
    """Make `import onnxruntime` give the stand-in. Children inherit that through `PYTHONPATH`."""
    os.environ["PYTHONPATH"] = search_path_with_stand_in()
    sys.path[:] = [IMPORTABLE, *(folder for folder in sys.path if folder != IMPORTABLE)]
    stand_in = sys.modules["tensorkiln.compat.onnxruntime"]
    if sys.modules.get(NAME) not in (None, stand_in):
        warnings.warn(
            "ONNX Runtime has been imported already, and the modules that imported it keep it. "
            "Call install() before importing them, or start the program with `kiln exec`.",
            stacklevel=2,
        )
        for name in [name for name in sys.modules if name.partition(".")[0] == NAME]:
            del sys.modules[name]
    sys.modules[NAME] = stand_in
    importlib.invalidate_caches()
