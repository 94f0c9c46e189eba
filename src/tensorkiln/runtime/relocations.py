"""How each processor's instructions hold an address. The numbers are those of its ELF ABI."""

import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tensorkiln.errors import DeviceError

# A stub is eight bytes of code that jump to the address in the next eight. That address also
# serves as the symbol's entry in the global offset table.
STUB_ADDRESS, STUB_BYTES = 8, 16

Patch = Callable[[bytearray, int, int, int], None]
"""Given the block, an offset in it, the address to refer to, and that offset's own address."""


class Machine(NamedTuple):
    stub: bytes
    relocations: Mapping[int, Patch]
    indirect: frozenset[int]  # those that refer to where the symbol's address is stored


def _absolute(block: bytearray, offset: int, target: int, _: int) -> None:
    struct.pack_into("<Q", block, offset, target)


def _relative(layout: str) -> Patch:
    write = struct.Struct(layout).pack_into
    return lambda block, offset, target, here: write(block, offset, target - here)


def _set_field(block: bytearray, offset: int, value: int, *, shift: int, bits: int) -> None:
    (instruction,) = struct.unpack_from("<I", block, offset)
    mask = ((1 << bits) - 1) << shift
    struct.pack_into("<I", block, offset, instruction & ~mask | value << shift & mask)


def _page(block: bytearray, offset: int, target: int, here: int) -> None:
    """`adrp` keeps the distance in 4 KiB pages, with its two lowest bits apart from the rest."""
    pages = (target >> 12) - (here >> 12)
    _set_field(block, offset, pages, shift=29, bits=2)
    _set_field(block, offset, pages >> 2, shift=5, bits=19)


def _within_page(unit: int) -> Patch:
    """A load or a store counts its offset in units of its own size."""

    def patch(block: bytearray, offset: int, target: int, _: int) -> None:
        _set_field(block, offset, target % 4096 // unit, shift=10, bits=12)

    return patch


def _branch(block: bytearray, offset: int, target: int, here: int) -> None:
    if abs(target - here) >= 1 << 27:
        raise DeviceError("compiled code can't be loaded: a call spans more than 128 MiB")
    _set_field(block, offset, (target - here) // 4, shift=0, bits=26)


_X86_64 = Machine(
    stub=bytes.fromhex("ff2502000000 0f0b"),  # jmp [rip + 2]; ud2
    relocations={
        1: _absolute,  # 64
        2: _relative("<i"),  # PC32
        4: _relative("<i"),  # PLT32
        9: _relative("<i"),  # GOTPCREL
        24: _relative("<q"),  # PC64
        41: _relative("<i"),  # GOTPCRELX
        42: _relative("<i"),  # REX_GOTPCRELX
    },
    indirect=frozenset({9, 41, 42}),
)

_AARCH64 = Machine(
    stub=bytes.fromhex("50000058 00021fd6"),  # ldr x16, .+8; br x16
    relocations={
        257: _absolute,  # ABS64
        260: _relative("<q"),  # PREL64
        261: _relative("<i"),  # PREL32
        275: _page,  # ADR_PREL_PG_HI21
        277: _within_page(1),  # ADD_ABS_LO12_NC
        278: _within_page(1),  # LDST8_ABS_LO12_NC
        282: _branch,  # JUMP26
        283: _branch,  # CALL26
        284: _within_page(2),  # LDST16_ABS_LO12_NC
        285: _within_page(4),  # LDST32_ABS_LO12_NC
        286: _within_page(8),  # LDST64_ABS_LO12_NC
        299: _within_page(16),  # LDST128_ABS_LO12_NC
        311: _page,  # ADR_GOT_PAGE
        312: _within_page(8),  # LD64_GOT_LO12_NC
    },
    indirect=frozenset({311, 312}),
)

MACHINES = {62: _X86_64, 183: _AARCH64}
