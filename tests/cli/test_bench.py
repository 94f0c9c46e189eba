from itertools import groupby

import pytest
from cli.samples import DIGITS

from tensorkiln.cli import timing

BENCH = ("bench", DIGITS / "digits.onnx", "--rounds", 2, "--against", "onnxruntime", "--profile")


@pytest.fixture(autouse=True)
def short_bursts(monkeypatch):
    monkeypatch.setattr(timing, "BURST_SECONDS", 0.001)
    monkeypatch.setattr(timing, "REST_SECONDS", 0)


def test_the_report_has_both_engines_and_the_kernels(kiln):
    report = kiln(*BENCH, "--json").json
    assert list(report["latency"]) == ["kiln", "onnxruntime"]
    for latency in report["latency"].values():
        assert 0 < latency["min_seconds"] <= latency["median_seconds"] <= latency["p99_seconds"]
    assert report["ratio"] > 0
    assert any(kernel["gflops"] for kernel in report["kernels"])


def test_the_tables_are_printed(kiln):
    out = kiln(*BENCH).out
    assert "GFLOP/s" in out and "times as long as ONNX Runtime" in out


def test_contenders_take_turns():
    calls = []
    timing.race({name: lambda name=name: calls.append(name) for name in "ab"}, rounds=2)
    assert [name for name, _ in groupby(calls)] == list("abab")


def test_the_ratio_is_taken_round_by_round():
    ours, theirs = timing.Timings([[1], [10], [90]]), timing.Timings([[2], [20], [3]])
    assert ours.ratio_to(theirs) == 0.5
