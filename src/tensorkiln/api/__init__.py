"""The public classes and functions. They are thin, and import the compiler only when it is used."""

from tensorkiln.api.builder import Builder
from tensorkiln.api.compilation import compile, from_torch, parse_onnx
from tensorkiln.api.executable import Executable
from tensorkiln.api.program import Program
from tensorkiln.api.saving import load, load_buffer, save, save_buffer
