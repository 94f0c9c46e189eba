"""Stand-ins for the interfaces that people already have code for."""

import os

# The folder from which `import onnxruntime` gives the stand-in.
IMPORTABLE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "onnxruntime", "importable")


def search_path_with_stand_in() -> str:
    """A value for `PYTHONPATH`. An empty entry in it would mean the working directory."""
    inherited = os.environ.get("PYTHONPATH")
    others = [x for x in inherited.split(os.pathsep) if x != IMPORTABLE] if inherited else []
    return os.pathsep.join([IMPORTABLE, *others])
