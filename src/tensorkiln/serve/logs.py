"""The server's log, as text or JSON, and its line for each request."""

import json
import logging
import re
import time
from datetime import UTC, datetime

_requests = logging.getLogger("tensorkiln.serve.requests")

MAX_FIELD_LENGTH = 256  # of a client's text in the request log

# Whatever a terminal acts on, or a reader of logs takes for the end of a line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


class TextFormatter(logging.Formatter):
    """A record's further lines are indented, so that no text in it can pass for another record."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {}).items()
        text = super().format(record) + "".join(f" {key}={json.dumps(x)}" for key, x in fields)
        return _CONTROLS.sub(lambda x: ascii(x[0])[1:-1], text).replace("\n", "\n  ")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(level: str, is_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if is_json else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("tensorkiln.serve").setLevel(level.upper())
    _requests.setLevel(logging.INFO)  # it has a flag of its own


def log_request(arrival: float, status: int | str, **texts: str) -> None:
    """`arrival` is from `time.monotonic`. Texts that are empty are left out."""
    fields: dict[str, object] = {key: x[:MAX_FIELD_LENGTH] for key, x in texts.items() if x}
    fields |= {"status": status, "ms": round((time.monotonic() - arrival) * 1000, 3)}
    _requests.info("request", extra={"fields": fields})
