"""Stores a graph's weights in fewer bits. The result is portable, and needs no new primitive.

`fold_weights` comes first. For "int8", the caller then runs `peak_probe` on its calibration data.
`quantize` comes last, since simplifying its result could fold the weights back into float32.
"""

from tensorkiln.passes.quantization.calibration import peak_probe, quantizable_activations
from tensorkiln.passes.quantization.candidates import fold_weights, weight_bytes
from tensorkiln.passes.quantization.quantizer import quantize
