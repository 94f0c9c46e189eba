"""The devices that can run a model, and the places of replicas on them."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, SupportsIndex, TypeAlias

from tensorkiln.abi import MOST_THREADS
from tensorkiln.errors import DeviceError, InputError
from tensorkiln.runtime import system

MOST_REPLICAS = 1024


@dataclass(frozen=True)
class Device:
    """`memory` (in bytes) and `cores` are what this process may use, within its container's limits.

    `core_ids` are the cores that it may run on. Under a quota there are more of them than `cores`.
    """

    name: str
    kind: str
    description: str
    memory: int
    cores: int
    core_ids: tuple[int, ...]


def devices() -> list[Device]:
    """The devices that this process can run models on."""
    limits = system.usable_memory(), system.usable_cores(), system.allowed_cores()
    return [Device("cpu", "cpu", system.processor_name(), *limits)]


Place: TypeAlias = Device | str | Iterable[int]


class Placement(NamedTuple):
    """A replica without `cores` may run on any."""

    threads: int
    cores: tuple[int, ...]
    has_own_pool: bool


def place_replicas(replicas: int | Iterable[Place], threads: int) -> list[Placement]:
    """Replicas that aren't given cores divide the machine, and take at most `threads` each."""
    if isinstance(replicas, str) or not isinstance(replicas, Iterable):
        if not isinstance(replicas, SupportsIndex):
            raise InputError(f"replicas must be a count or a list of places, not {replicas!r}.")
        count = operator.index(replicas)
        sets: list[tuple[int, ...]] = [()] * min(count, MOST_REPLICAS)
    else:
        sets = list(map(_cores_of, replicas))
        count = len(sets)
    if not 1 <= count <= MOST_REPLICAS:
        raise InputError(f"There must be from 1 to {MOST_REPLICAS} replicas, not {count}.")
    if sets == [()]:
        return [Placement(threads, (), has_own_pool=False)]
    share = min(threads, max(1, system.usable_cores() // count))
    return [Placement(min(len(x), MOST_THREADS) or share, x, has_own_pool=True) for x in sets]


def _cores_of(place: Place) -> tuple[int, ...]:
    if isinstance(place, Device | str):
        name = place if isinstance(place, str) else place.name
        if name not in (names := [device.name for device in devices()]):
            raise DeviceError(f"There is no device {name!r}, only {', '.join(names)}.")
        return ()
    try:
        cores = tuple(sorted(set(map(operator.index, place))))
    except TypeError:
        cores = ()
    if not cores:
        raise InputError(f"A replica needs a device or a set of cores, like {{0, 1}}: {place!r}.")
    if missing := set(cores).difference(allowed := system.allowed_cores()):
        raise DeviceError(f"This process can't use core {min(missing)}, only {list(allowed)}.")
    return cores
