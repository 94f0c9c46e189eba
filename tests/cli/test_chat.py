import io

from text_models import write_json, write_llama

from tensorkiln import text
from tensorkiln.cli.console import say_piece

FLAGS = "--max-tokens", "8", "--temperature", "0"


def shown(capsys, generator, messages):
    reply = generator.chat(messages, max_tokens=8, temperature=0).text
    say_piece(reply + "\n")
    return reply, capsys.readouterr().out


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(contents)]


def test_it_answers_once_or_remembers_what_fits(kiln, tmp_path, monkeypatch, capsys):
    generator = text.Generator(write_llama(tmp_path / "llama"))
    answer, first = shown(capsys, generator, turns("Hi"))
    _, second = shown(capsys, generator, turns("Hi", answer, "More"))
    _, third = shown(capsys, generator, turns("x" * 990))
    assert kiln("chat", "llama", "--prompt", "Hi", *FLAGS).out == first
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n\n{'x' * 2000}\nMore\n{'x' * 990}\n"))
    result = kiln("chat", "llama", *FLAGS)
    assert result.out == first + second + third and "Too long" in result.err


def test_a_reply_cant_control_the_terminal(capsys):
    say_piece("a\x1b[2J\r\n\t👩‍🔬")
    assert capsys.readouterr().out == "a\\x1b[2J\\r\n\t👩‍🔬"


def test_faults_are_messages(kiln, tmp_path):
    assert "is not a folder" in kiln("chat", "nowhere", status=1).err
    assert "w4a8" in kiln("chat", "nowhere", "--quantize", "q4", status=1).err
    write_json(tmp_path / "empty", {"config.json": {}})
    assert "model.safetensors" in kiln("chat", "empty", status=1).err
