import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples" / "kernels"


@pytest.mark.parametrize(
    ("name", "output"),
    [("matmul", "agrees"), ("histogram", "letter is a."), ("mandelbrot", "@" * 56)],
)
@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_an_example_runs(name, output, target, capsys):
    runpy.run_path(str(FOLDER / f"{name}.py"))["main"](target)
    assert output in capsys.readouterr().out
