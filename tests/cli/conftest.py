import json
from dataclasses import dataclass

import onnx
import pytest
from cli.samples import make_model

from tensorkiln.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def kiln(capsys, tmp_path, monkeypatch):
    """Runs the command in a scratch folder. An exception that escapes it fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        result = Result(stop.value.code, *capsys.readouterr())
        assert result.status == status, result
        return result

    return run


@pytest.fixture
def model(tmp_path):
    """Saves a graph, given as text, and returns the path."""

    def save(graph, **options):
        onnx.save(make_model(graph), tmp_path / "model.onnx", **options)
        return tmp_path / "model.onnx"

    return save
