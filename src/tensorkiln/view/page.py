"""Puts a report, its script and its styles into one file that loads nothing else."""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template
from typing import Any


def render_page(report: dict[str, Any]) -> bytes:
    """A model's names are only ever in the JSON, and the script only ever shows them as text."""
    page, script, styles = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "js", "css")
    )
    data = json.dumps(report, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")
    policy = f"default-src 'none'; script-src '{_hash(script)}'; style-src '{_hash(styles)}'"
    return (
        Template(page).substitute(policy=policy, styles=styles, data=data, script=script).encode()
    )


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
