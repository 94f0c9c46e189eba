"""What `import onnxruntime` finds after `install()`, or under `kiln exec`."""

import sys

import tensorkiln.compat.onnxruntime

sys.modules[__name__] = tensorkiln.compat.onnxruntime
