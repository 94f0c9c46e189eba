"""The com.microsoft domain: what ONNX Runtime's optimizers and quantizers write into a model.

Where its schemas are silent, an operator means what ONNX Runtime's CPU provider does.
"""

from tensorkiln.frontend.onnx.operators.microsoft import (
    fused,
    group_query_attention,
    matmul_nbits,
    moe,
    multi_head_attention,
    quantized,
    skip_norms,
)
