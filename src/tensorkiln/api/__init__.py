"""The public classes and functions. They are thin, and import the compiler only when it is used."""

from tensorkiln.api.compiling import compile, parse_onnx
from tensorkiln.api.executable import Executable
from tensorkiln.api.program import Program

__all__ = ["Executable", "Program", "compile", "parse_onnx"]
