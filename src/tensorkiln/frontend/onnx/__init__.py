"""Reads ONNX models into graphs.

`files`, `wire` and `initializers` get a model off the disk without copying its weights. `importer`
walks its nodes in the order that `toposort` gives, and `operators` says what each of them means.
"""

from tensorkiln.frontend.onnx.files import Source, external_files
from tensorkiln.frontend.onnx.importer import import_model
