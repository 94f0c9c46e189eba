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
