"""Puts into words what a kernel did wrong when it ran on the host."""

from collections.abc import Sequence

from tensorkiln.abi import Fault, Grid, KernelInfo, Site
from tensorkiln.errors import DeviceError


def fault_in(kernel: str, info: KernelInfo, grid: Sequence[int]) -> DeviceError:
    """`grid` is the launch's record."""
    site = info.sites[grid[Grid.SITE] - 1]
    group = _coordinates(grid[Grid.GROUP], grid[Grid.SIZES : Grid.SIZES + 3])
    thread = f"Thread {_coordinates(grid[Grid.THREAD], info.group)} of group {group}"
    other = f"thread {_coordinates(grid[Grid.OTHER], info.group)}"
    first, count = grid[Grid.PLACE] // site.itemsize, site.size // site.itemsize
    index = f"indices {first} to {first + count - 1}" if count > 1 else f"index {first}"
    access = f"{thread} {site.action} {index} of {site.array}"
    match grid[Grid.FAULT]:
        case Fault.BOUNDS:
            what = "an access out of bounds"
            how = f"{access}, whose size is {grid[Grid.OTHER] // site.itemsize}."
        case Fault.ALIGNMENT:
            what = "a misaligned access"
            how = f"{access}, at an address that isn't a multiple of {site.size} bytes."
        case Fault.RACE:
            rival = info.sites[grid[Grid.OTHER_SITE]]
            what = "a race in shared memory"
            how = f"{access},\n  and {other} {rival.action} it{_at(rival)} with no barrier between."
        case _:
            what = f"a divergent {site.action}"
            team = "group" if site.action == "barrier" else "wave"
            absence = "has returned" if grid[Grid.PLACE] else "doesn't"
            how = f"{thread} reaches it, but {other} {absence}. The whole {team} must."
    return DeviceError(f"Kernel {kernel!r} has {what}{_at(site)}.\n  {how}")


def _at(site: Site) -> str:
    return f" at {site.line}" if site.line else ""


def _coordinates(number: int, sizes: Sequence[int]) -> str:
    """As `5` along one axis, and as `(5, 2)` along two."""
    width, height, depth = sizes
    place = number % width, number // width % height, number // (width * height)
    return str(place if depth > 1 else place[:2] if height > 1 else number)
