import json
import random

import pytest
from text_models import CALL, END, END_CALL, script, write_json

import tensorkiln as kiln
from tensorkiln.text.folder import ModelFolder
from tensorkiln.text.options import Options
from tensorkiln.text.replies import CallReader, Reply
from tensorkiln.text.tokenizer import Detokenizer, Tokenizer
from tensorkiln.text.tool_calls import ToolUse

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"$defs": {"city": {"enum": ["Oslo", "Lima"]}}, "additionalProperties": False}
CITY |= {"properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'


def test_a_stream_never_splits_a_character(generator, monkeypatch):
    script(generator, monkeypatch, [*"é漢😀!".encode(), 0xE6, END])
    assert list(generator.stream("a", temperature=0)) == [*"é漢😀!", "\ufffd"]


def test_any_bytes_decode_in_a_stream_as_they_do_at_once(generator):
    rng = random.Random(0)
    for alphabet in ([0xFF], [0xE6, 0xBC, 0xA2, 0x80], range(256)):
        tokens, detokenizer = rng.choices(alphabet, k=300), Detokenizer(generator._tokenizer)
        streamed = "".join(map(detokenizer.add, tokens)) + detokenizer.flush()
        assert streamed == bytes(tokens).decode(errors="replace")


@pytest.mark.parametrize(
    ("stop", "expected", "count"),
    [("abc", "x ab a", 9), (["c y", "b a"], "x a", 6), ("x", "", 1), ("y!", "x ab aabc y", 12)],
)
def test_a_stop_string_may_span_tokens(generator, monkeypatch, stop, expected, count):
    script(generator, monkeypatch, [*b"x ab aabc y", END])
    reply = generator.generate("a", stop=stop, temperature=0)
    assert (reply.text, len(reply.tokens), reply.finish_reason) == (expected, count, "stop")
    assert "".join(generator.stream("a", stop=stop, temperature=0)) == expected


def test_a_continuation_keeps_the_space_that_a_lone_reply_loses(tmp_path):
    """SentencePiece marks the start of each word, and drops the space before the first."""
    marks = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
    model = {"type": "WordLevel", "vocab": {"▁a": 0, "▁b": 1, "c": 2}, "unk_token": "c"}
    spec = {"version": "1.0", "pre_tokenizer": marks, "decoder": marks, "model": model}
    write_json(tmp_path, {"tokenizer.json": spec})
    for context, expected in (([0], " bc a"), ([], "bc a")):
        detokenizer = Detokenizer(Tokenizer(ModelFolder(tmp_path)), context)
        assert "".join(map(detokenizer.add, [1, 2, 0])) == expected


def test_calls_are_taken_out_of_the_text(generator, monkeypatch):
    call = [CALL, *f"\n{OSLO}\n".encode(), END_CALL]
    script(generator, monkeypatch, [*b"Wait.", *call, 10, *call, END])
    reply = generator.chat(HELLO, tools=TOOLS, temperature=0)
    assert (reply.text, reply.finish_reason) == ("Wait.", "tool_calls")
    assert [(x.name, x.arguments) for x in reply.tool_calls] == [
        ("weather", '{"city": "Oslo"}')
    ] * 2
    assert not generator.chat(HELLO, tools=TOOLS, tool_choice="none", temperature=0).tool_calls


@pytest.mark.parametrize(
    ("sign", "written", "names"),
    [
        ("[TOOL_CALLS]", f'[TOOL_CALLS] [{OSLO}, {{"name": "time"}}]', ["weather", "time"]),
        ('"parameters": ', OSLO.replace("arguments", "parameters"), ["weather"]),
        ('"parameters": ', f"<|python_tag|>{OSLO}", ["weather"]),
        ('"parameters": ', f"Like {OSLO}", []),
        ("<tool_call>", f"<tool_call>{OSLO[:-3]}", []),
        ("<tool_call>", '<tool_call>{"name": "unknown"}</tool_call>', []),
        ("<tool_call>", "1 <tool", []),
    ],
)
def test_each_familys_calls_are_read_and_anything_else_stays_text(sign, written, names):
    reader = CallReader(ToolUse(f"tools {sign}", Options(tools=TOOLS)))
    reply = Reply("".join(map(reader.add, written)))
    reader.finish(reply)
    assert [x.name for x in reply.tool_calls] == names and reply.text == ("" if names else written)


@pytest.mark.parametrize("choice", ["required", TOOLS[0]])
def test_a_forced_call_fits_its_tool(generator, choice):
    allowed = [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]
    allowed += [("time", {})] * (choice == "required")
    for seed in range(4):
        (call,) = generator.chat(HELLO, tools=TOOLS, tool_choice=choice, seed=seed).tool_calls
        assert (call.name, json.loads(call.arguments)) in allowed


@pytest.mark.parametrize(("city", "count"), [('"Oslo"', 1), ("NaN", 0), (r'"\ud83d"', 0)])
def test_arguments_that_json_cant_carry_stay_text(city, count):
    written = f'<tool_call>{{"name": "weather", "arguments": {{"city": {city}}}}}</tool_call>'
    assert len(ToolUse("tools <tool_call>", Options(tools=TOOLS)).parse(written)) == count


def test_tools_that_cant_be_called_are_refused(generator):
    with pytest.raises(kiln.InputError, match="no known way"):
        ToolUse("{{ messages }}", Options(tools=TOOLS))
    with pytest.raises(kiln.InputError, match="no tool 'time'"):
        generator.chat(HELLO, tools=TOOLS[:1], tool_choice=TOOLS[1])
    with pytest.raises(kiln.InputError, match="no tools"):
        generator.chat(HELLO, tool_choice="required")
    with pytest.raises(kiln.InputError, match="would lose calls"):
        generator.stream(HELLO, tools=TOOLS)
