"""`kiln devices`."""

from dataclasses import asdict

import tensorkiln as kiln
from tensorkiln.cli.console import format_bytes, print_json, print_table, say
from tensorkiln.cli.options import Json
from tensorkiln.runtime.gpu.device import HARDWARE
from tensorkiln.runtime.gpu.discovery import devices_of


def devices(as_json: Json = False) -> None:
    """List the devices that can run a model."""
    found = kiln.devices()
    if as_json:
        print_json({"devices": list(map(asdict, found))})
        return
    rows = ((x.name, x.kind, format_bytes(x.memory), x.cores, x.description) for x in found)
    headings = ["Name", "Kind", "Memory", "Cores", "Description"]
    print_table(headings, rows, numeric=["Memory", "Cores"])
    for kind in HARDWARE:
        try:
            devices_of(kind)
        except kiln.DeviceError as error:
            say(f"No {kind} device: {error}")
