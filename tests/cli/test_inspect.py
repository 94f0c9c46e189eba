import pytest
from cli.samples import CHAIN, LOOKUP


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
