import pytest
from harness import HOST, SCHEDULES, assert_matches_at, build

from tensorkiln import codegen


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compile_and_check(addend=1, target=HOST):
    assert_matches_at(build(lambda x: x + addend, target, x=("n",)), n=[9])


def entries(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def test_a_second_compile_generates_no_code(folder, monkeypatch):
    compile_and_check()
    monkeypatch.delattr(codegen, "object_code")
    compile_and_check()


def test_another_model_or_target_has_its_own_entry(folder):
    counts = []
    for addend, schedule in [(1, "sse"), (2, "sse"), (2, "avx512")]:
        compile_and_check(addend, SCHEDULES[schedule])
        counts.append(len(entries(folder)))
    assert counts[0] < counts[1] < counts[2]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda code: code[:-1], lambda code: code[:99] + b"\xcc" * 99 + code[198:]],
    ids=["emptied", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    compile_and_check()
    whole = entries(folder)
    for path, code in whole.items():
        path.write_bytes(damage(code))
    compile_and_check()
    assert entries(folder) == whole


def test_a_cache_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file, where a folder should be")
    compile_and_check()


def test_the_cache_is_trimmed_to_its_limit(folder, monkeypatch):
    compile_and_check()
    compile_and_check(2)
    limit = sum(map(len, entries(folder).values())) + 100
    monkeypatch.setenv("KILN_CACHE_BYTES", str(limit))
    (folder / "my-model.kiln").write_bytes(bytes(limit))
    for addend in (3, 4):
        compile_and_check(addend)
    (folder / "my-model.kiln").unlink()  # it wasn't taken for an entry
    assert 0 < sum(map(len, entries(folder).values())) <= limit
