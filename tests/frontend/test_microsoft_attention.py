"""The attention operators of com.microsoft, against ONNX Runtime."""

import numpy as np
import pytest
from frontend.contrib import (
    Fixed,
    assert_agrees,
    assert_is_one_attention,
    check,
    floats,
    integers,
    one_node,
    quantized,
    session_of,
)
from frontend.models import run

import tensorkiln as kiln

HEADS, SIZE = 4, 16
WIDTH = HEADS * SIZE

MASKS = {
    "none": lambda batch, length, total: None,
    "ends": lambda batch, length, total: integers(1, total + 1, batch),
    "keys": lambda batch, length, total: with_first_kept(integers(0, 2, batch, total)),
    "pairs": lambda batch, length, total: with_first_kept(integers(0, 2, batch, length, total)),
}


def with_first_kept(mask):
    """Where every key has the penalty, its rounding swamps the scores."""
    mask[..., 0] = 1
    return mask


def projection(columns=3 * WIDTH):
    return [Fixed(floats(24, columns) / 5), Fixed(floats(columns))]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("has_past", [False, True])
def test_attention(mask, causal, has_past):
    def operands(batch, length):
        past = floats(2, batch, HEADS, batch + 3, SIZE) if has_past else None
        total = length + has_past * (batch + 3)
        return [floats(batch, length, 24), *projection(), MASKS[mask](batch, length, total), past]

    options = {"num_heads": HEADS, "unidirectional": causal, "outputs": 1 + has_past}
    assert_is_one_attention(check("Attention", operands, native=has_past and causal, **options))


def test_attention_with_left_padding():
    def operands(batch, length):
        mask = np.concatenate([np.full(batch, length, np.int32), integers(0, length, batch)])
        return [floats(batch, length, 24), *projection(), mask]

    check("Attention", operands, num_heads=HEADS, native=True)


def test_attention_with_a_bias_a_scale_a_penalty_and_narrower_values():
    def operands(batch, length):
        mask, bias = integers(0, 2, batch, length), floats(1, HEADS, length, length)
        return [floats(batch, length, 24), *projection(2 * WIDTH + 8), mask, None, bias]

    options = {"qkv_hidden_sizes": [WIDTH, WIDTH, 8], "scale": 0.1, "mask_filter_value": -2.0}
    assert_is_one_attention(check("Attention", operands, num_heads=HEADS, **options))


@pytest.mark.parametrize("columns", [(), (3 * WIDTH,)], ids=["whole", "per column"])
@pytest.mark.parametrize("has_past", [False, True])
def test_quantized_attention(columns, has_past):
    def operands(batch, length):
        return [
            quantized(batch, length, 24),
            Fixed(quantized(24, 3 * WIDTH)),
            Fixed(floats(3 * WIDTH)),
            np.float32(0.01),
            Fixed(0.002 + np.abs(floats(*columns)) / 1000),
            MASKS["keys"](batch, length, length + 3 * has_past),
            np.uint8(120),
            Fixed(integers(120, 136, *columns, dtype=np.uint8)),
            floats(2, batch, HEADS, 3, SIZE) if has_past else None,
        ]

    options = {"num_heads": HEADS, "unidirectional": int(has_past), "outputs": 1 + has_past}
    assert_is_one_attention(check("QAttention", operands, **options))


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("past", [0, 3])
def test_multi_head_attention(mask, causal, past):
    def operands(batch, length):
        total = length + past
        return [
            *(floats(batch, length, WIDTH) for _ in range(3)),
            Fixed(floats(3 * WIDTH)),
            MASKS[mask](batch, length, total),
            floats(batch, 1, length, total),
            *(floats(batch, HEADS, past, SIZE) for _ in range(2) if past),
        ]

    options = {"num_heads": HEADS, "unidirectional": causal, "outputs": 3}
    native = mask == "keys" and past
    assert_is_one_attention(check("MultiHeadAttention", operands, native=native, **options))


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("is_split", [False, True])
def test_cross_attention(causal, is_split):
    def operands(batch, length):
        shape = (batch, HEADS, length + 2, SIZE) if is_split else (batch, length + 2, WIDTH)
        return [floats(batch, length, WIDTH), floats(*shape), floats(*shape), floats(3 * WIDTH)]

    check("MultiHeadAttention", operands, num_heads=HEADS, unidirectional=causal)


def test_multi_head_attention_gives_its_scores():
    proto, [feeds] = one_node("MultiHeadAttention", [floats(3, 2, 5, WIDTH)], 4, num_heads=HEADS)
    proto.graph.output[3].type.tensor_type.elem_type = 1  # ONNX Runtime can't infer it
    assert_agrees(run(proto, **feeds)["y3"], session_of(proto).run(None, feeds)[3])


def multi_head(*operands):
    proto, [feeds] = one_node("MultiHeadAttention", [operands], outputs=3, num_heads=HEADS)
    return list(run(proto, **feeds).values())


def test_packing_changes_nothing():
    """ONNX Runtime has these forms only on GPUs."""
    packed, bias = floats(2, 5, HEADS, 3, SIZE), floats(3 * WIDTH)
    parts = [packed[:, :, :, n].reshape(2, 5, WIDTH) for n in range(3)]
    expected = multi_head(*parts, bias)[0]
    assert_agrees(multi_head(packed, None, None, bias)[0], expected)
    assert_agrees(multi_head(parts[0], packed[:, :, :, 1:], None, bias)[0], expected)


def test_room_to_spare_in_the_past_changes_nothing():
    new = [*(floats(2, 2, WIDTH) for _ in range(3)), None, None, None]
    past = floats(2, 2, HEADS, 9, SIZE)
    y, keys, _ = multi_head(*new, *past, np.array([3], np.int32))
    expected, expected_keys, _ = multi_head(*new, *past[:, :, :, :3])
    assert keys.shape == past[0].shape
    assert_agrees(y, expected)
    assert_agrees(keys[:, :, :5], expected_keys)
    np.testing.assert_array_equal(keys[:, :, 5:], past[0][:, :, 5:])


def angles(count):
    table = floats(40, count)
    return [Fixed(np.cos(table)), Fixed(np.sin(table))]


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("form", ["offset", "positions", "partial"])
def test_rotary_embedding(interleaved, rank, form):
    def operands(batch, length):
        x = floats(batch, length, WIDTH) if rank == 3 else floats(batch, HEADS, length, SIZE)
        positions = integers(
            0, 30, *((1,) if form == "offset" else (batch, length)), dtype=np.int64
        )
        return [x, positions, *angles(4 if form == "partial" else SIZE // 2)]

    options = {"num_heads": HEADS, "rotary_embedding_dim": 8} if form == "partial" else {}
    check("RotaryEmbedding", operands, interleaved=interleaved, scale=0.5, **options)


# The batch, the new tokens, the tokens before them, and the room in the cache.
STEPS = {
    "growing": [(2, 5, 0, 0), (3, 1, 7, 7), (1, 4, 6, 6), (1, 1, 0, 0)],
    "shared": [(2, 5, 0, 16), (3, 1, 7, 20), (1, 4, 6, 10)],
}


def grouped(*, packed=False, extras=lambda batch, length, total: [], dtype=np.float32):
    def operands(batch, length, past, room):
        total = past + length
        parts = [floats(batch, length, n * SIZE, dtype=dtype) for n in (HEADS, 2, 2)]
        last = np.full(batch, total - 1, np.int32)
        if length == 1:
            last[1:] = integers(0, total, batch - 1)
        caches = floats(2, batch, 2, room, SIZE, dtype=dtype)
        for sequence, position in enumerate(last):
            caches[:, sequence, :, position + 1 - length :] = 0
        return [
            *([np.concatenate(parts, 2), None, None] if packed else parts),
            *caches,
            last,
            np.int32(total),
            *extras(batch, length, total),
        ]

    return operands


def check_grouped(operands, **options):
    options = {"sizes": STEPS["growing"], "outputs": 3, **options}
    return check("GroupQueryAttention", operands, num_heads=HEADS, kv_num_heads=2, **options)


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": 0},
        {"local_window_size": 1},
        {"local_window_size": 3},
        {"softcap": 1.5, "scale": 0.7},
        {"smooth_softmax": 1},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
    ],
    ids=str,
)
def test_group_query_attention(steps, packed, options):
    operands = grouped(packed=packed, extras=lambda *_: angles(8) if "do_rotary" in options else [])
    native = packed and options == {"do_rotary": 1}
    assert_is_one_attention(check_grouped(operands, sizes=STEPS[steps], native=native, **options))


def test_group_query_attention_with_positions_a_bias_and_sinks():
    def extras(batch, length, total):
        positions = integers(0, 30, batch, length, dtype=np.int64)
        return [*angles(8), positions, floats(batch, 1, length, total), floats(HEADS)]

    graph = check_grouped(grouped(extras=extras), do_rotary=1, softcap=2.0, native=True)
    assert_is_one_attention(graph)


def test_group_query_attention_with_padded_chunks():
    def operands(batch, length):
        given = grouped()(batch, length, 4, 16)
        return [*given, *[None] * 9, np.full(batch, length, np.int32)]

    check_grouped(operands, sizes=[(2, 3), (1, 5)])


@pytest.mark.parametrize("stage", [1, 2])
def test_group_query_attention_gives_its_scores(stage):
    check_grouped(grouped(), outputs=4, qk_output=stage)


def test_group_query_attention_without_a_past():
    def operands(batch, length):
        given = grouped()(batch, length, 0, 0)
        return [*given[:3], None, None, *given[5:]]

    check_grouped(operands, sizes=[(2, 5), (1, 1)])


def test_group_query_attention_in_half_precision():
    assert_is_one_attention(check_grouped(grouped(dtype=np.float16), native=True))


def test_chunks_of_unequal_lengths_use_all_their_positions():
    def operands(batch, length, total):
        counts = integers(0, length + 1, batch)
        last = np.maximum(counts + integers(0, total - length + 1, batch), 1) - 1
        positions = integers(0, 30, batch, length, dtype=np.int64)
        given = [*grouped()(batch, length, 0, 16)[:3], *floats(2, batch, 2, 16, SIZE)]
        return [*given, last, np.int32(total), *angles(8), positions, *[None] * 6, counts]

    cases = [operands(*each) for each in [(4, 3, 3), (3, 5, 9), (5, 1, 6)]]
    for feeds, actual, expected in grouped_runs(cases, do_rotary=1):
        for n, (count, last) in enumerate(zip(feeds["x16"], feeds["x5"], strict=True)):
            assert_agrees(actual[0][n, :count], expected[0][n, :count])
            assert_agrees(actual[1][n, :, : last + 1], expected[1][n, :, : last + 1])


def grouped_model(cases, **options):
    return one_node("GroupQueryAttention", cases, 3, num_heads=HEADS, kv_num_heads=2, **options)


def grouped_runs(cases, **options):
    """Each case's inputs, our results and ONNX Runtime's, for outputs with unspecified parts."""
    proto, feeds = grouped_model(cases, **options)
    executable, session = kiln.compile(proto), session_of(proto)
    return [(given, executable.run(given), session.run(None, given)) for given in feeds]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("options", [{"do_rotary": 1}, {"local_window_size": 3}], ids=str)
@pytest.mark.parametrize("sometimes", [False, True])
def test_another_layers_cache_is_read_and_left_as_it_is(dtype, options, sometimes):
    def operands(batch, length, past, room):
        given = grouped(dtype=dtype)(batch, length, past, max(room, past + length))
        if not (sometimes and length == 4):
            given[1:3] = [x[:, :0] for x in given[1:3]]
        given[3:5] = floats(2, *given[3].shape, dtype=dtype)
        tables = [Fixed(table.array.astype(dtype)) for table in angles(8)]
        return given + tables * ("do_rotary" in options)

    sizes = STEPS["growing"] + STEPS["shared"]
    graph = check_grouped(operands, sizes=sizes, native=dtype == np.float32, **options)
    assert_is_one_attention(graph)


@pytest.mark.parametrize("capacity", [4, 7])
@pytest.mark.parametrize("in_chunks", [False, True])
def test_a_windowed_cache_keeps_the_latest_tokens(capacity, in_chunks):
    def operands(length, totals):
        batch, total, last = len(totals), max(totals), np.int32(totals) - 1
        new = [floats(batch, length, n * SIZE) for n in (HEADS, 2, 2)]
        extras = [*angles(8), None, floats(batch, 1, length, total), floats(HEADS), *[None] * 4]
        counts = integers(0, length + 1, batch) if in_chunks else None
        return [*new, *floats(2, batch, 2, capacity, SIZE), last, np.int32(total), *extras, counts]

    steps = [(3, [3, 3]), (9, [9]), (1, range(1, 18)), (3, [9]), (10, [23])]
    cases = [operands(*step) for step in steps + [(4, range(4, 20))] * in_chunks]
    options = {"local_window_size": 4, "sliding_window_cache": 1, "do_rotary": 1}
    for feeds, actual, expected in grouped_runs(cases, **options):
        for n, total in enumerate(feeds["x5"] + 1):
            count, rows = feeds["x16"][n] if in_chunks else None, total
            while rows > capacity:
                rows -= capacity - 3
            assert_agrees(actual[0][n, :count], expected[0][n, :count])
            for cache in (1, 2):
                assert actual[cache].shape == expected[cache].shape
                assert_agrees(actual[cache][n, :, :rows], expected[cache][n, :, :rows])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("granularity", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_quantized_caches(bits, granularity, dtype):
    def operands(batch, length, past, room):
        given = grouped(dtype=dtype)(batch, length, past, room)
        shape = (2, batch, 2, room, SIZE * bits // 8)
        given[3:5] = quantized(*shape, dtype=np.int8 if bits == 8 else np.uint8)
        scales = floats(2, *((1,) if granularity == "PER_TENSOR" else (1, 2, 1, SIZE)))
        return [*given, *[None] * 5, *map(Fixed, (2 + np.abs(scales)) / 2**bits)]

    options = {"k_quant_type": granularity, "v_quant_type": granularity, "kv_cache_bit_width": bits}
    sizes = STEPS["growing"] + STEPS["shared"]
    assert_is_one_attention(check_grouped(operands, sizes=sizes, native=bits == 4, **options))


def test_heads_are_normalized_before_they_are_rotated():
    """ONNX Runtime has this only on GPUs, so it is given heads that are normalized already."""

    def normalized(x, weights, epsilon):
        heads = x.reshape(-1, SIZE)
        scaled = heads / np.sqrt((heads**2).mean(1, keepdims=True) + epsilon) * weights
        return scaled.reshape(x.shape)

    given, norms = [*grouped()(1, 4, 6, 6), *angles(8)], floats(2, SIZE)
    options = {"do_rotary": 1, "qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}
    proto, [feeds] = grouped_model([[*given, *[None] * 5, *norms]], **options)
    given[:2] = map(normalized, given[:2], norms, (0.5, 0.25))
    plain, [plain_feeds] = grouped_model([given], do_rotary=1)
    expected = session_of(plain).run(None, plain_feeds)
    for actual, wanted in zip(kiln.compile(proto).run(feeds), expected, strict=True):
        assert_agrees(actual, wanted)


def test_lengths_that_contradict_each_other_fail_the_run():
    cases = [grouped()(*sizes) for sizes in STEPS["shared"]]
    cases[0][1:3] = [x[:, :0] for x in cases[0][1:3]]
    proto, [*_, feeds] = grouped_model(cases)
    executable = kiln.compile(proto)
    for last in (10, -3):
        with pytest.raises(kiln.InputError, match="x5"):
            executable.run(feeds | {"x5": np.int32([last])})
    with pytest.raises(kiln.InputError, match="must make up total_sequence_length"):
        executable.run(feeds | {"x6": np.int32(15)})
    with pytest.raises(kiln.InputError, match="a new key for each query"):
        executable.run(feeds | {name: feeds[name][:, :2] for name in ("x1", "x2")})


def test_a_windowed_cache_must_hold_its_window():
    options = {"local_window_size": 8, "sliding_window_cache": 1}
    proto, _ = grouped_model([grouped()(1, 1, 3, 4)], **options)
    with pytest.raises(kiln.ModelError, match="must hold local_window_size rows"):
        kiln.parse_onnx(proto)


def test_a_named_head_size_is_shown_as_a_number():
    proto, feeds = grouped_model([grouped(packed=True)(*sizes) for sizes in STEPS["growing"]])
    for cache in proto.graph.input[1:3]:
        cache.type.tensor_type.shape.dim[3].dim_param = "head_size"
    executable = kiln.compile(proto)
    for each in (kiln.parse_onnx(proto), executable):
        assert [spec.shape[3] for spec in (*each.inputs[1:3], *each.outputs[1:])] == [SIZE] * 4
    assert_agrees(executable.run(feeds[1])[0], session_of(proto).run(None, feeds[1])[0])
