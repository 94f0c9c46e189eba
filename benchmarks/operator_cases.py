"""Single operators of every family, at the shapes and dtypes that real models give them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.zoo import Feeds

OPSETS = {"": 21, "com.microsoft": 1, "ai.onnx.ml": 3}


class Given(NamedTuple):
    """An operand that is made only when its case runs. An input's first axis is symbolic."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: float = 0
    high: float | None = None  # without one, floats are normal and integers take their whole range
    is_weight: bool = False

    def array(self, rng: np.random.Generator) -> np.ndarray:
        if self.dtype == "bool":
            return rng.random(self.shape) < 0.5
        if "int" in self.dtype:
            limits = np.iinfo(self.dtype)
            ends = (limits.min, limits.max) if self.high is None else (self.low, self.high)
            return rng.integers(*ends, self.shape, self.dtype)
        if self.high is None:
            return rng.standard_normal(self.shape).astype(self.dtype)
        return rng.uniform(self.low, self.high, self.shape).astype(self.dtype)


def x(*shape: int, **options: Any) -> Given:
    return Given(shape, **options)


def w(*shape: int, **options: Any) -> Given:
    return Given(shape, **options, is_weight=True)


class Case(NamedTuple):
    """Operands that aren't `Given` are constants. The attribute `more` makes any large ones."""

    op_type: str
    operands: tuple[Any, ...]
    attributes: dict[str, Any]
    note: str = ""
    outputs: int = 1

    @property
    def name(self) -> str:
        given = [each for each in self.operands if isinstance(each, Given)][:2]
        shapes = ", ".join("x".join(map(str, each.shape)) for each in given)
        dtype = "" if given[0].dtype == "float32" else given[0].dtype
        return " ".join(filter(None, (self.op_type.rpartition(".")[2], dtype, shapes, self.note)))

    def build(self) -> tuple[bytes, Feeds]:
        rng, names, feeds, constants = np.random.default_rng(0), [], {}, []
        for number, operand in enumerate(self.operands):
            names.append(name := "" if operand is None else f"v{number}")
            if isinstance(operand, Given) and not operand.is_weight:
                feeds[name] = operand.array(rng)
            elif name:
                value = operand.array(rng) if isinstance(operand, Given) else np.asarray(operand)
                constants.append(numpy_helper.from_array(value, name))
        attributes = dict(self.attributes)
        attributes |= attributes.pop("more", dict)()
        domain, _, op_type = self.op_type.rpartition(".")
        results = [f"y{number}" for number in range(self.outputs)]
        node = helper.make_node(op_type, names, results, domain=domain, **attributes)
        inputs = [
            _port(name, array.dtype, [f"n{len(array)}", *array.shape[1:]])
            for name, array in feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        graph = helper.make_graph([node], "case", inputs, outputs, constants)
        opsets = [helper.make_opsetid(*pair) for pair in OPSETS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return model.SerializeToString(), feeds


def _port(name: str, dtype: Any, shape: list[Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def case(op_type: str, *operands: Any, note: str = "", outputs: int = 1, **attributes: Any) -> Case:
    return Case(op_type, operands, attributes, note, outputs)


def elementwise() -> Iterator[Case]:
    for name in ("Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Gelu", "Sin", "Softplus", "Round"):
        yield case(name, x(1, 64, 56, 56))
    yield case("Log", x(512, 768, high=9))
    yield case("Pow", x(512, 768, high=9), x(512, 768))
    for dtype in ("float32", "float64", "float16", "int32", "int64", "uint8"):
        yield case("Add", x(512, 768, dtype=dtype), x(512, 768, dtype=dtype))
    yield case("Mul", x(2, 3, 224, 224), w(3, 1, 1))
    yield case("Mul", x(2, 224, 224, 3), w(3))
    yield case("Div", x(512, 768, dtype="int64"), x(512, 768, dtype="int64", low=1, high=99))
    yield case("Where", x(512, 768, dtype="bool"), x(512, 768), x(512, 768))
    yield case("Greater", x(512, 768), x(512, 768))
    yield case("And", x(2048, 768, dtype="bool"), x(2048, 768, dtype="bool"))
    for source, target in ("uint8", "float32"), ("float32", "float16"), ("float16", "float32"):
        to = helper.np_dtype_to_tensor_dtype(np.dtype(target))
        yield case("Cast", x(1024, 768, dtype=source), to=to, note=f"to {target}")


def movement() -> Iterator[Case]:
    yield case("Transpose", x(1, 64, 112, 112), perm=[0, 2, 3, 1])
    yield case("Transpose", x(1, 3, 640, 640), perm=[0, 2, 3, 1])
    yield case("Transpose", x(1, 640, 640, 3), perm=[0, 3, 1, 2])
    yield case("Transpose", x(1, 640, 640, 3, dtype="uint8"), perm=[0, 3, 1, 2])
    yield case("Transpose", x(4, 128, 12, 64), perm=[0, 2, 1, 3])
    yield case("Transpose", x(1000, 1000, dtype="int64"))
    yield case("Concat", x(1, 64, 80, 80), x(1, 32, 80, 80), axis=1)
    yield case("Concat", x(100_000, 2), x(100_000, 3), axis=1)
    yield case("Split", x(512, 2304), axis=1, num_outputs=3, outputs=3)
    yield case("Slice", x(1, 3, 640, 640), [0, 1], [640, 640], [2, 3], [2, 2], note="by 2")
    for mode in ("constant", "reflect"):
        yield case("Pad", x(1, 32, 128, 128), [0, 0, 2, 2] * 2, mode=mode, note=mode)
    yield case("Tile", x(64, 768), [4, 2])
    yield case("Expand", x(512, 1), [512, 1024])
    yield case("DepthToSpace", x(1, 48, 128, 128), blocksize=4, mode="CRD")
    yield case("SpaceToDepth", x(1, 16, 128, 128), blocksize=2)
    yield case("Trilu", x(2, 512, 512))


def indexing() -> Iterator[Case]:
    def ids(*shape: int, high: int) -> Given:
        return x(*shape, dtype="int64", high=high)

    yield case("Gather", w(30_000, 384), ids(8, 128, high=30_000))
    yield case("Gather", x(256, 4096), ids(1000, high=4096), axis=1)
    yield case("GatherElements", x(256, 4096), ids(256, 512, high=4096), axis=1)
    yield case("GatherND", x(200, 200, 16), ids(20_000, 2, high=200))
    updates = ids(256, 512, high=4096), x(256, 512)
    yield case("ScatterElements", x(256, 4096), *updates, axis=1, reduction="add")
    yield case("ScatterND", x(5000, 64), ids(20_000, 1, high=5000), x(20_000, 64), reduction="add")
    yield case("OneHot", ids(2048, high=256), 256, np.float32([0, 1]))
    yield case("NonZero", x(500, 1000, dtype="bool"))
    yield case("Compress", x(20_000, 16), x(20_000, dtype="bool"), axis=0)


def reductions() -> Iterator[Case]:
    for shape, axes in [
        *(((512, 768), [1]), ((512, 768), [0]), ((200_000, 4), [1]), ((200_000, 4), [0])),
        *(((1, 2_000_000), [1]), ((1, 256, 56, 56), [2, 3]), ((1, 256, 56, 56), [1])),
    ]:
        yield case("ReduceSum", x(*shape), axes, note=f"over {axes}")
    yield case("ReduceMax", x(8400, 80), [1])
    yield case("ReduceMax", x(512, 768, dtype="int64"), [1])
    yield case("ReduceL2", x(512, 768), [1])
    yield case("ArgMax", x(16, 50_000), axis=1)
    yield case("ArgMax", x(1, 21, 256, 256), axis=1)
    yield case("ArgMax", x(8400, 80), axis=1)
    yield case("CumSum", x(256, 4096), 1, note="along rows")
    yield case("CumSum", x(256, 4096), 0, note="down columns")
    for shape, axis in (
        ((1536, 128), 1),
        ((8, 50_000), 1),
        ((100_000, 3), 1),
        ((1, 21, 128, 128), 1),
    ):
        yield case("Softmax", x(*shape), axis=axis)
    yield case("LogSoftmax", x(128, 10_000))
    yield case("LayerNormalization", x(512, 768), w(768), w(768))
    yield case("LayerNormalization", x(20_000, 32), w(32), w(32))
    yield case("InstanceNormalization", x(1, 32, 128, 128), w(32), w(32))
    yield case("GroupNormalization", x(1, 320, 32, 32), w(320), w(320), num_groups=32)
    yield case("BatchNormalization", x(1, 64, 56, 56), w(64), w(64), w(64), w(64, high=1))
    yield case("LRN", x(1, 96, 55, 55), size=5)


def sorting() -> Iterator[Case]:
    for rows, length, count in (
        *((1, 10**6, 10**6), (64, 4096, 4096), (8, 50_000, 50)),
        *((1, 24_000, 300), (4096, 64, 8), (4096, 8, 2)),
    ):
        yield case("TopK", x(rows, length), [count], outputs=2, note=f"first {count}")
    for kinds in (1000, 10**6):
        yield case("Unique", x(2 * 10**6, dtype="int64", high=kinds), outputs=4, note=f"of {kinds}")
    limits = [100], np.float32([0.5])
    for classes, least in (80, 0.0), (80, 0.9), (80, 0.999), (1, 0.5):
        boxes, scores = x(1, 8400, 4, high=640), x(1, classes, 8400, high=1)
        yield case(
            "NonMaxSuppression", boxes, scores, *limits, np.float32([least]), note=f"over {least}"
        )


def products() -> Iterator[Case]:
    for rows, depth, columns in (
        *((1, 2048, 2048), (8, 768, 3072), (512, 768, 768), (100_000, 16, 4), (4096, 512, 1)),
    ):
        yield case("MatMul", x(rows, depth), w(depth, columns))
    for rows in (1, 16, 512):
        yield case("MatMul", x(rows, 1024), x(1024, 1024), note="at run time")
    yield case("MatMul", x(96, 128, 64), x(96, 64, 128))
    yield case("MatMul", x(20_000, 4, 4), x(20_000, 4, 4))
    yield case("MatMul", x(256, 512, dtype="float64"), w(512, 512, dtype="float64"))
    yield case("Gemm", x(16, 1024), x(4096, 1024), transB=1, note="at run time")
    yield case("Einsum", x(8, 100, 256), x(8, 256, 32, 32), equation="bqc,bchw->bqhw")


def quantized() -> Iterator[Case]:
    for rows in (1, 128):
        for bits, block, level in (4, 32, 4), (4, 32, 0), (4, 128, 4), (8, 32, 4), (2, 32, 0):
            weights = w(2048, 2048 // block, block * bits // 8, dtype="uint8")
            yield case(
                *("com.microsoft.MatMulNBits", x(rows, 2048), weights, w(2048, 2048 // block)),
                K=2048,
                N=2048,
                bits=bits,
                block_size=block,
                accuracy_level=level,
                note=f"level {level}",
            )
    byte, zero, scale = {"dtype": "uint8"}, np.uint8(128), np.float32(0.02)
    for rows in (1, 128):
        yield case("MatMulInteger", x(rows, 768, **byte), w(768, 3072, dtype="int8"), zero)
    for shape, weights, groups in (
        ((1, 64, 56, 56), (64, 64, 3, 3), 1),
        ((1, 256, 28, 28), (128, 256, 1, 1), 1),
        ((1, 144, 56, 56), (144, 1, 3, 3), 144),
    ):
        kernel = w(*weights, dtype="int8"), scale, np.int8(0)
        operands = x(*shape, **byte), scale, zero, *kernel, scale * 500, zero
        yield case("QLinearConv", *operands, group=groups, pads=[weights[-1] // 2] * 4)
    yield case("QuantizeLinear", x(1024, 768), scale, zero)
    yield case("DequantizeLinear", x(1024, 768, **byte), scale, zero)
    yield case("DynamicQuantizeLinear", x(1024, 768), outputs=3)


def convolutions() -> Iterator[Case]:
    for shape, weights, stride, dilation in (
        ((1, 3, 224, 224), (64, 3, 7, 7), 2, 1),
        ((1, 3, 224, 224), (768, 3, 16, 16), 16, 1),
        ((1, 1, 256, 256), (8, 1, 3, 3), 1, 1),
        ((1, 16, 256, 256), (1, 16, 3, 3), 1, 1),
        ((1, 8, 128, 128), (8, 8, 3, 3), 1, 1),
        ((1, 64, 56, 56), (64, 64, 3, 3), 1, 1),
        ((1, 128, 32, 32), (128, 128, 3, 3), 1, 4),
        ((1, 256, 28, 28), (128, 256, 1, 1), 1, 1),
        ((1, 128, 56, 56), (128, 4, 3, 3), 1, 1),
        ((1, 144, 56, 56), (144, 1, 3, 3), 1, 1),
        ((1, 96, 56, 56), (96, 1, 7, 7), 1, 1),
        ((1, 128, 32, 32), (128, 1, 31, 31), 1, 1),
        ((1, 3, 256, 256), (3, 1, 11, 11), 1, 1),
        ((1, 1, 160_000), (64, 1, 10), 5, 1),
        ((1, 1, 48_000), (514, 1, 512), 160, 1),
        ((1, 32, 16_000), (32, 32, 7), 1, 3),
        ((1, 256, 500), (256, 256, 3), 1, 1),
        ((1, 512, 500), (512, 1, 31), 1, 1),
        ((1, 16, 16, 48, 48), (16, 16, 3, 3, 3), 1, 1),
    ):
        rank, pad = len(shape) - 2, (weights[-1] - 1) // 2 * dilation * (stride < weights[-1])
        window = {"strides": [stride] * rank, "dilations": [dilation] * rank}
        window |= {"pads": [pad] * 2 * rank, "group": shape[1] // weights[1]}
        yield case("Conv", x(*shape), w(*weights), w(weights[0]), **window)
    for shape, weights, stride in (
        ((1, 16, 16, 24, 24), (16, 8, 2, 2, 2), 2),
        ((1, 32, 128, 128), (32, 16, 2, 2), 2),
        ((1, 256, 28, 28), (256, 128, 2, 2), 2),
        ((1, 64, 64, 64), (64, 3, 4, 4), 2),
        ((1, 256, 400), (256, 128, 16), 8),
    ):
        rank, pad = len(shape) - 2, (weights[-1] - stride) // 2
        window = {"strides": [stride] * rank, "pads": [pad] * 2 * rank}
        yield case("ConvTranspose", x(*shape), w(*weights), **window)


def pools() -> Iterator[Case]:
    for name in ("MaxPool", "AveragePool"):
        for shape, size, stride in (
            *(((1, 64, 112, 112), 3, 2), ((1, 3, 512, 512), 2, 2), ((1, 256, 20, 20), 13, 1)),
            *(((1, 1, 256, 256), 31, 1), ((1, 64, 64, 64), 16, 16), ((1, 64, 8000), 4, 4)),
            *(((8, 7, 4096), 25, 1), ((1, 16, 32, 32, 32), 2, 2)),
        ):
            rank, pad = len(shape) - 2, size // 2 * (stride < size)
            window = {"kernel_shape": [size] * rank, "strides": [stride] * rank}
            yield case(name, x(*shape), **window, pads=[pad] * 2 * rank, note=f"of {size}")
    yield case("GlobalAveragePool", x(8, 2048, 7, 7))


def sampling() -> Iterator[Case]:
    for mode in ("nearest", "linear", "cubic"):
        for shape, factor in ((1, 64, 40, 40), 2), ((1, 3, 720, 1280), 0.35):
            scales = np.float32([1, 1, factor, factor])
            yield case("Resize", x(*shape), None, scales, mode=mode, note=mode)
    yield case("GridSample", x(1, 32, 64, 64), x(1, 64, 64, 2, low=-1, high=1))
    regions = x(100, 4, high=50), np.zeros(100, np.int64)
    window = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    yield case("RoiAlign", x(1, 256, 50, 50), *regions, **window)


def sequences() -> Iterator[Case]:
    for name, gates in ("LSTM", 4), ("GRU", 3):
        for batch, size in (1, 128), (16, 256):
            weights = (w(1, gates * size, size, low=-0.1, high=0.1) for _ in range(2))
            yield case(name, x(100, batch, size), *weights, hidden_size=size)
    yield case("STFT", x(1, 48_000, 1), 160, w(400), 400)
    yield case("DFT", x(64, 1024, 2))
    for new, past in (1, 2000), (512, 0):
        caches = [x(1, 3, past, 64)] * 2
        lengths = np.int32([new + past - 1]), np.int32(new + past)
        operands = x(1, new, 15 * 64), None, None, *caches, *lengths
        heads = {"num_heads": 9, "kv_num_heads": 3}
        yield case("com.microsoft.GroupQueryAttention", *operands, **heads, outputs=3)
    yield case("com.microsoft.MultiHeadAttention", *[x(2, 256, 768)] * 3, num_heads=12)
    passing = [helper.make_node("Identity", [name], [f"next_{name}"]) for name in ("go", "table")]
    body = helper.make_graph(
        [*passing, helper.make_node("Gather", ["table", "trip"], ["picked"])],
        "body",
        [_port("trip", np.dtype("i8"), []), _port("go", np.dtype(bool), []), _table("table")],
        [_port("next_go", np.dtype(bool), []), _table("next_table"), _table("picked", [])],
    )
    yield case("Loop", 2000, None, x(10**6), body=body, outputs=2, note="carried unchanged")


def _table(name: str, shape: Any = ("length",)) -> onnx.ValueInfoProto:
    return _port(name, np.dtype("float32"), list(shape))


def trees() -> Iterator[Case]:
    for rows, leaves, note in (
        (1000, [63] * 300, "300 trees of 63 leaves"),
        (1, [63] * 3000, "3000 trees of 63 leaves"),
        (1000, [2000] * 100, "100 trees of 2000 leaves"),
        (5000, [8] * 500 + [-200], "one deep tree"),
    ):
        yield case("ai.onnx.ml.TreeEnsembleRegressor", x(rows, 20), more=_forest(leaves), note=note)


def _forest(leaf_counts: list[int]) -> Callable[[], dict[str, Any]]:
    """Trees grow at a random leaf, as LightGBM's do, or with a negative count at the newest."""

    def attributes() -> dict[str, Any]:
        rng, nodes = np.random.default_rng(0), []
        for tree, count in enumerate(leaf_counts):
            leaves, first_children = [0], {}
            while len(leaves) < abs(count):
                parent = leaves.pop(-1 if count < 0 else rng.integers(len(leaves)))
                first_children[parent] = child = 2 * len(first_children) + 1
                leaves += [child, child + 1]
            nodes += [(tree, n, first_children.get(n, 0)) for n in range(2 * len(leaves) - 1)]
        tree_ids, ids, children = np.array(nodes).T
        is_leaf = children == 0
        columns = {
            "nodes_treeids": tree_ids,
            "nodes_nodeids": ids,
            "nodes_featureids": rng.integers(0, 20, len(ids)),
            "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
            "nodes_values": rng.standard_normal(len(ids)),
            "nodes_truenodeids": children,
            "nodes_falsenodeids": children + ~is_leaf,
            "target_treeids": tree_ids[is_leaf],
            "target_nodeids": ids[is_leaf],
            "target_ids": 0 * ids[is_leaf],
            "target_weights": rng.standard_normal(is_leaf.sum()),
        }
        return {name: column.tolist() for name, column in columns.items()} | {"n_targets": 1}

    return attributes


FAMILIES = (
    *(elementwise, movement, indexing, reductions, sorting, products, quantized),
    *(convolutions, pools, sampling, sequences, trees),
)
