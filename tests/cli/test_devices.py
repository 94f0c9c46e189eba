import json

from typer.testing import CliRunner

import tensorkiln as kiln
from tensorkiln.cli.app import app


def test_the_table_has_a_row_for_each_device():
    heading, row = CliRunner().invoke(app, ["devices"]).output.splitlines()[:2]
    assert heading.split()[:4] == ["Name", "Kind", "Memory", "Cores"]
    assert row.split()[:2] == ["cpu", "cpu"]


def test_the_report_as_json():
    cpu = json.loads(CliRunner().invoke(app, ["devices", "--json"]).output)["devices"][0]
    assert (cpu["name"], cpu["cores"]) == ("cpu", kiln.devices()[0].cores)
