import pytest
from cli.samples import CHAIN, LOOKUP
from gpu_tools import GFX1100, SM_90, each, need

from tensorkiln.codegen.gpu import resources


def test_the_summary_has_the_interface_and_the_size(kiln, model):
    report = kiln("inspect", model(LOOKUP), "--dim", "batch=2", "--json").json
    assert report["inputs"] == [{"name": "ids", "dtype": "int64", "shape": [2, "length"]}]
    assert (report["weights"], report["weight_bytes"]) == (3, 12)
    assert report["operators"] == {"Gather": 1}
    assert "(batch, length)" in kiln("inspect", model(LOOKUP)).out


@pytest.mark.parametrize(
    ("stage", "words"),
    [("graph", "tanh"), ("kernels", "g0:"), ("loops", "for "), ("llvm", "define"), ("asm", "ret")],
)
def test_each_stage_can_be_shown(kiln, model, stage, words):
    assert words in kiln("inspect", model(CHAIN), "--show", stage).out


def test_code_for_another_machine_can_be_shown(kiln, model):
    flags = ("--show", "asm", "--target", "cpu:aarch64", "--json")
    assert ".4s" in kiln("inspect", model(CHAIN), *flags).json["text"]


@each(GFX1100, SM_90)
def test_a_gpu_target_adds_what_each_kernel_uses(kiln, model, target):
    need("ptxas" if target is SM_90 else "ld.lld")
    arguments = "inspect", model(LOOKUP), "--target", target.name
    (kernel,) = kiln(*arguments, "--json").json["kernels"]
    assert (kernel["launches"], kernel["shared_bytes"], kernel["spills"]) == (1, 0, 0)
    assert [x["offset"] for x in kernel["arguments"][:3]] == [0, 8, 16]
    row = next(line for line in kiln(*arguments).out.splitlines() if kernel["kernel"] in line)
    assert row.split()[:3] == [kernel["kernel"], "1", str(kernel["registers"])]


def test_without_ptxas_the_report_says_what_it_lacks(kiln, model, monkeypatch):
    monkeypatch.setattr(resources, "find_ptxas", lambda: None)
    text = kiln("inspect", model(CHAIN), "--target", "cuda:sm_90").out
    assert "shared bytes" in text
    assert "settled by ptxas" in text


@pytest.mark.parametrize(("stage", "words"), [("loops", "group_id"), ("asm", ".visible .entry")])
def test_a_gpus_code_can_be_shown(kiln, model, stage, words):
    assert words in kiln("inspect", model(CHAIN), "--show", stage, "--target", "cuda:sm_90").out
