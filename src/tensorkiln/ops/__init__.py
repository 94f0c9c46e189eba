"""The operators. Each has a type rule and a NumPy meaning, side by side.

A name in capitals is a primitive, which is strict about its operands. The functions in lower case
build nodes as NumPy would: they broadcast, and take negative axes and plain numbers.
"""

from tensorkiln.ops.attention import ATTENTION
from tensorkiln.ops.composites import (
    SOFTMAX,
    arg_extreme,
    clip,
    full,
    gelu,
    is_nan,
    log_sum_exp,
    mean,
    positions,
    refusing,
    refusing_outside,
    sigmoid,
    sliding_windows,
    softmax,
    take_along_axis,
    triangular,
)
from tensorkiln.ops.contractions import MATMUL, matmul
from tensorkiln.ops.control import IF, LOOP, RESULT, RanksDifferError, branch, loop
from tensorkiln.ops.convolution import CONV, POOL, Window, conv, is_channelwise, pool, window_of
from tensorkiln.ops.decision_trees import FIND_LEAVES
from tensorkiln.ops.determinants import determinant
from tensorkiln.ops.dynamic_dims import MEASURE, measure
from tensorkiln.ops.dynamic_quantization import ROUND_BLOCKS
from tensorkiln.ops.elementwise import (
    BITCAST,
    CAST,
    SCALAR_OPS,
    WHERE,
    absolute,
    add,
    atan,
    bit_and,
    bit_not,
    bit_or,
    bit_xor,
    bitcast,
    cast,
    ceil,
    cos,
    div,
    equal,
    erf,
    exp,
    expm1,
    floor,
    less,
    less_equal,
    log,
    log1p,
    maximum,
    minimum,
    mod,
    mul,
    neg,
    power,
    rem,
    rint,
    shift_left,
    shift_right,
    sin,
    sqrt,
    sub,
    tanh,
    where,
)
from tensorkiln.ops.encodings import DECODE, Encoding, decode, decode_blocks, decode_packed
from tensorkiln.ops.folding import fold, known, uniform_value
from tensorkiln.ops.fourier import Complex, fft, inverse_fft, inverse_real_fft
from tensorkiln.ops.gather_scatter import GATHER, SCATTER, gather, scatter
from tensorkiln.ops.host import HOST_CALL, host_call
from tensorkiln.ops.interpreter import interpret, trace
from tensorkiln.ops.markers import DETACH, MAY_ALIAS, REQUIRE, ROWWISE, detach, requiring, rowwise
from tensorkiln.ops.movement import (
    BROADCAST,
    CONCAT,
    COPY,
    PAD,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    broadcast_shapes,
    broadcast_to,
    concat,
    crop,
    flip,
    narrow,
    pad,
    pad_or_crop,
    repeat,
    reshape,
    squeeze,
    swap_last,
    tile,
    transpose,
    unsqueeze,
    with_size,
)
from tensorkiln.ops.nn.norms import divide_by_rms, standardize
from tensorkiln.ops.nn.paged_attention import PAGE_TOKENS, PAGED_ATTENTION, paged_attention
from tensorkiln.ops.randomness import random_classes, random_key, random_normal, random_uniform
from tensorkiln.ops.reductions import REDUCE, SCAN, identity_of, reduce, scan
from tensorkiln.ops.selection import distinct_rows, flat_nonzero, nonzero
from tensorkiln.ops.sort import ARGSORT, argsort
from tensorkiln.ops.sources import (
    CONSTANT,
    DIMS,
    INPUT,
    IOTA,
    PARAMETER,
    constant,
    dims,
    graph_input,
    iota,
    parameter,
)
from tensorkiln.ops.transposed_convolution import conv_transpose
from tensorkiln.ops.type_rules import normalize_axis
from tensorkiln.ops.user_kernels import LAUNCH, launch
