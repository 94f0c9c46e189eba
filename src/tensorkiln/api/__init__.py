"""The public classes and functions. They are thin, and import the compiler only when it is used."""

from tensorkiln.api.compiling import compile, parse_onnx
from tensorkiln.api.executable import Executable
from tensorkiln.api.program import Program
from tensorkiln.api.runner import Runner
from tensorkiln.runtime.devices import devices

__all__ = ["Executable", "Program", "Runner", "compile", "devices", "parse_onnx"]
