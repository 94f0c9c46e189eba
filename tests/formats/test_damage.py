"""A bad file gives a FormatError that says what is wrong, before any of its code is loaded."""

import json
import random

import numpy as np
import pytest
from cli.samples import DIGITS
from formats import samples
from formats.samples import FORMATS, edited

import tensorkiln as kiln
from tensorkiln.formats import binary_format, files, hashing
from tensorkiln.formats.document import VERSION
from tensorkiln.runtime import engine


@pytest.fixture(scope="module")
def executable():
    return kiln.compile(samples.program_of(lambda x: x + 1, x=(2,)))


@pytest.fixture
def no_code_is_loaded(executable, monkeypatch):
    monkeypatch.setattr(engine, "Library", lambda *_: pytest.fail("code was loaded"))


def refusal(data):
    with pytest.raises(kiln.FormatError) as caught:
        kiln.load_buffer(data)
    return str(caught.value)


def flipped(data, position, bits=0xFF):
    return data[:position] + bytes([data[position] ^ bits]) + data[position + 1 :]


def test_every_flipped_byte_is_noticed(executable, no_code_is_loaded):
    data = kiln.save_buffer(executable)
    for position in range(len(data)):
        assert "is damaged" in refusal(flipped(data, position, 1 << position % 8)), position


@pytest.mark.parametrize("format", FORMATS)
def test_every_truncation_is_noticed(format):
    data = kiln.save_buffer(samples.dense(2), format)
    for length in range(len(data)):
        assert "is truncated" in refusal(data[:length]), length


def test_every_chunk_of_a_large_file_is_checked():
    array = np.zeros(2 * hashing.CHUNK_BYTES + 5, np.uint8)
    data = kiln.save_buffer(array)
    assert not kiln.load_buffer(data).any()
    for position in (binary_format.PAGE - 1, hashing.CHUNK_BYTES, array.size, len(data) - 20):
        assert "don't match their checksum" in refusal(flipped(data, position))
    assert "1 bytes follow its end" in refusal(data + b"\0")


def test_a_newer_version_says_so(executable, no_code_is_loaded):
    data = kiln.save_buffer(executable)
    lengths = np.frombuffer(data, "<u8", 2, 16).tolist()
    newer = binary_format.header(VERSION + 1, *lengths) + data[binary_format.HEADER_BYTES :]
    as_json = json.dumps(
        json.loads(kiln.save_buffer(executable, "json")) | {"version": VERSION + 1}
    )
    for data in (newer, as_json.encode()):
        assert f"format version {VERSION + 1}, which is newer" in refusal(data)


def test_other_files_are_told_apart(tmp_path):
    (tmp_path / "other.json").write_text('{"format": "other"}')
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "empty").touch()
    for path, fault in {
        DIGITS / "digits.onnx": "is not a file that tensorkiln saved",
        tmp_path / "other.json": "is JSON, but not",
        tmp_path / "pointer": "is a Git LFS pointer",
        tmp_path / "empty": "is truncated: it is empty",
        tmp_path / "missing": "does not exist",
        tmp_path: "is not a regular file",
    }.items():
        with pytest.raises(kiln.FormatError, match=f"{path.name}' {fault}"):
            kiln.load(path)


def nodes_in(content, op):
    return [x["apply"] for x in content["shared"] if x.get("apply", {}).get("op") == op]


def set_attribute(op, name, value):
    def edit(content):
        node = nodes_in(content, op)[0]
        node["attrs"] = list((dict(node["attrs"]) | {name: value}).items())

    return edit


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda x: nodes_in(x, "matmul")[0].update(op="levitate"), "no operator 'levitate'"),
        (lambda x: nodes_in(x, "matmul")[0]["inputs"].reverse(), "20 is not 8"),
        (lambda x: nodes_in(x, "matmul")[0].update(inputs=[999, 999]), "before it is made"),
        (lambda x: x["value"]["Graph"].update(definitions=[]), "invalid graph"),
        (lambda x: x["value"]["Graph"].update(colour=1), r"no field Graph\.colour"),
        (lambda x: x.update(value={"Image": {}}), "no kind of value 'Image'"),
        (set_attribute("result", "dtype", {"dtype": "float64"}), "don't fit"),
        (set_attribute("concat", "axis", "0"), "axis of a concat"),
        (
            lambda x: nodes_in(x, "constant")[0]["attrs"][0][1]["array"].update(offset=4),
            "outside its blob",
        ),
    ],
)
def test_a_graph_is_checked_even_if_its_checksums_match(edit, fault):
    with pytest.raises(kiln.FormatError, match=f"is not valid: .*({fault})"):
        kiln.load_buffer(edited(kiln.save_buffer(samples.everything()), edit))


def test_random_edits_of_json_text_never_give_something_else(executable, no_code_is_loaded):
    data, chooser = kiln.save_buffer(executable, "json"), random.Random(0)
    original = files.read_buffer(data, "")
    for _ in range(1500):
        start = chooser.randrange(chooser.choice([1500, len(data)]))
        junk = bytes(chooser.choices(b'{}[]",:019.e-A\\\xff\0', k=chooser.randrange(3)))
        try:
            document = files.read_buffer(data[:start] + junk + data[start + 1 :], "")
        except kiln.FormatError:
            continue
        assert document == original


ODD_VALUES = [None, True, -1, 0, 1, 3, 1 << 40, 0.5, "", "add", [], [0], [[1, 0]], {}, {"node": 3}]


def places_in(tree):
    keys = range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ()
    for key in keys:
        yield tree, key
        yield from places_in(tree[key])


@pytest.mark.parametrize("format", FORMATS)
def test_random_edits_behind_good_checksums_give_a_program_or_a_format_error(format):
    data, chooser = kiln.save_buffer(samples.everything()), random.Random(format)

    def mutate(content):
        holder, key = chooser.choice(list(places_in(content)))
        if chooser.random() < 0.2:
            del holder[key]
        else:
            holder[key] = chooser.choice(ODD_VALUES)

    refused = 0
    for _ in range(300):
        try:
            program = kiln.load_buffer(edited(data, mutate, format))
        except kiln.FormatError:
            refused += 1
        else:
            assert str(program) and repr(program)
    assert refused > 200
