"""`from_torch`, `ExportedProgram`s and `.pt2` files."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import tensorkiln as kiln


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, *, scale):
        return self.linear(x).relu() * scale


MODULE = Scaled().eval()
EXAMPLE = (torch.randn(2, 4),), {"scale": torch.randn(3)}
FREE_BATCH = {"x": {0: torch.export.Dim("batch")}, "scale": None}


def assert_matches(model):
    executable = kiln.compile(model)
    for rows in (1, 5):
        x, scale = torch.randn(rows, 4), torch.randn(3)
        (y,) = executable.run({"x": x, "scale": scale})
        torch.testing.assert_close(torch.from_dlpack(y), MODULE(x, scale=scale))


def test_a_module_keeps_its_symbolic_sizes():
    program = kiln.from_torch(MODULE, *EXAMPLE, dynamic_shapes=FREE_BATCH)
    assert [(x.name, x.shape) for x in program.inputs] == [("x", ("batch", 4)), ("scale", (3,))]
    assert_matches(program)


def test_a_program_keeps_the_weights_that_it_was_given():
    linear, x = nn.Linear(64, 64).eval(), torch.randn(2, 64)
    program, expected = kiln.from_torch(linear, x), linear(x)
    nn.init.zeros_(linear.weight)
    (y,) = kiln.compile(program).run({"input": x})
    torch.testing.assert_close(torch.from_dlpack(y), expected)


def test_an_exported_program_and_its_file(tmp_path):
    exported = torch.export.export(MODULE, *EXAMPLE, dynamic_shapes=FREE_BATCH)
    torch.export.save(exported, path := tmp_path / "model.pt2")
    assert_matches(exported)
    assert_matches(path)
    command = [sys.executable, "-m", "tensorkiln", "inspect", path, "--json"]
    assert json.loads(subprocess.check_output(command))["inputs"][1]["name"] == "scale"
    warm = f"import sys, tensorkiln; tensorkiln.compile('{path}'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", warm]) == b"False\n"


def test_a_damaged_file(tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(b"PK and no more")
    with pytest.raises(kiln.ModelError, match=r"torch\.export\.save"):
        kiln.compile(path)


def test_what_cannot_be_exported_is_named():
    class Eigenvalues(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x)

    with pytest.raises(kiln.UnsupportedError, match="eigh"):
        kiln.from_torch(Eigenvalues().eval(), (torch.eye(3),))
