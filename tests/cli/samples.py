"""Small models, written in ONNX's own text form."""

from pathlib import Path

import onnx

DIGITS = Path(__file__).parents[2] / "examples" / "digits"

CHAIN = """(float[batch, 4] x) => (float[batch, 4] y) {
    [first] a = Relu(x)
    [second] b = Tanh(a)
    [third] c = Add(b, x)
    [fourth] y = Neg(c)
}"""

LOOKUP = """(int64[batch, length] ids) => (float[batch, length] y)
<float[3] table = {0.5, 1.5, 2.5}> {
    y = Gather(table, ids)
}"""

SUM = "(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"


def make_model(graph: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> sample {graph}')
