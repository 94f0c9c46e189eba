"""Elementary functions of float32 and float64, in the loop IR's own instructions.

LLVM would turn its intrinsics into a call to the C library for each lane. These stay vectors, are
accurate to a few ulps with or without fused multiply-add, and treat special values as C does. A
lane's result never depends on the lanes beside it.
"""

from tensorkiln.backends.kernels.math.exponential import exp, exp_of_negative, expm1
from tensorkiln.backends.kernels.math.logarithm import log, log1p
from tensorkiln.backends.kernels.math.powers import power
from tensorkiln.backends.kernels.math.remainder import fmod
from tensorkiln.backends.kernels.math.sigmoids import erf, tanh
from tensorkiln.backends.kernels.math.trigonometry import atan, cos, sin
