"""A client's text stays text."""

import json
import logging
import subprocess
import sys

from serving import PATIENCE, eventually, negation, serving, write_model

from tensorkiln.serve.logs import JsonFormatter, TextFormatter

ODD = 'a\n2030-01-01 ERROR b\r\x1b[2J\u2028"'


def test_each_request_has_one_line_whatever_its_id(tmp_path, caplog):
    write_model(tmp_path, "m", negation())
    caplog.set_level(logging.INFO, "tensorkiln.serve.requests")
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
    with serving(tmp_path, log_requests=True) as served:
        served.fetch("/v2/models/m/infer", {"id": ODD, "inputs": [tensor]})
        served.fetch("/v2/models/a%0Ab")
        served.client("grpc").is_server_live()
        eventually(lambda: len(caplog.records) == 3)
    entries = [json.loads(JsonFormatter().format(record)) for record in caplog.records]
    assert [x["status"] for x in entries] == [200, 404, "OK"]
    assert (entries[0]["id"], entries[0]["client"]) == (ODD, "127.0.0.1")
    assert (entries[1]["path"], entries[2]["method"]) == ("/v2/models/a\nb", "ServerLive")
    assert all(TextFormatter().format(record).isprintable() for record in caplog.records)


def test_no_line_of_a_message_can_pass_for_a_record():
    first, *rest = TextFormatter().format(logging.makeLogRecord({"msg": ODD})).splitlines()
    assert first.endswith(" a") and rest == [r'  2030-01-01 ERROR b\r\x1b[2J\u2028"']


def test_a_failure_to_start_is_json_too(tmp_path):
    write_model(tmp_path, "broken", None, "no config")
    ports = [f"--{x}-port=0" for x in ("http", "grpc", "metrics")]
    command = [sys.executable, "-c", "from tensorkiln.cli import main; main()", "serve", tmp_path]
    command += ["--exit-on-error", "--log-format=json", *ports]
    ended = subprocess.run(command, capture_output=True, timeout=PATIENCE)
    *_, last = map(json.loads, ended.stderr.splitlines())
    assert (ended.returncode, last["level"]) == (1, "ERROR")
    assert last["message"].startswith("ModelError: failed to load 'broken'")
