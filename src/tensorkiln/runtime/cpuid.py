"""Asks the processor what it can do, without the tenth of a second that importing LLVM takes."""

import ctypes
from functools import cache

from tensorkiln.runtime import system

# void query(uint32 leaf, uint32 subleaf, uint32 out[4]), which stores eax, ebx, ecx and edx.
_CPUID = bytes.fromhex(
    "53 4989d0 89f8 89f1"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi
    "0fa2"  # cpuid
    "418900 41895804 41894808 4189500c"  # mov [r8], eax; [r8+4], ebx; [r8+8], ecx; [r8+12], edx
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret

_EXTENDED = 0x8000_0000
_HAS_XGETBV = 1 << 27

# The order of the words on x86-64. The last says which registers the operating system saves.
_BASIC_C, _BASIC_D, _MORE_B, _MORE_C, _MORE_D, _NEW_A, _NEW_D, _EXTENDED_C, _SAVED = range(9)

_BITS = {
    "ssse3": (_BASIC_C, 9),
    "fma": (_BASIC_C, 12),
    "cx16": (_BASIC_C, 13),
    "sse4.2": (_BASIC_C, 20),
    "movbe": (_BASIC_C, 22),
    "popcnt": (_BASIC_C, 23),
    "f16c": (_BASIC_C, 29),
    "bmi": (_MORE_B, 3),
    "avx2": (_MORE_B, 5),
    "bmi2": (_MORE_B, 8),
    "avx512f": (_MORE_B, 16),
    "avx512dq": (_MORE_B, 17),
    "avx512cd": (_MORE_B, 28),
    "avx512bw": (_MORE_B, 30),
    "avx512vl": (_MORE_B, 31),
    "sahf": (_EXTENDED_C, 0),
    "lzcnt": (_EXTENDED_C, 5),
}
_REGISTERS_NEEDED = {"avx2": 0b110, "avx512f": 0b1110_0110}


@cache
def feature_words() -> tuple[int, ...]:
    """The processor's own bit masks. One that has every bit of another can run that one's code."""
    if system.architecture() != "x86_64":
        return system.hardware_capabilities()
    code = _CPUID + _XGETBV
    memory = system.load_code(len(code), lambda _: code)
    word, start = ctypes.c_uint32, system.address_of(memory)
    query = ctypes.CFUNCTYPE(None, word, word, ctypes.c_void_p)(start)

    def ask(leaf: int, subleaf: int = 0) -> list[int]:
        query(leaf, subleaf, out := (word * 4)())
        return list(out)

    def cpuid(leaf: int, subleaf: int = 0) -> list[int]:
        """A leaf past the last one would answer with another's bits."""
        return ask(leaf, subleaf) if leaf <= ask(leaf & _EXTENDED)[0] else [0] * 4

    basic, more, new, extended = cpuid(1), cpuid(7), cpuid(7, 1), cpuid(_EXTENDED + 1)
    saved = ctypes.CFUNCTYPE(word)(start + len(_CPUID))() if basic[2] & _HAS_XGETBV else 0
    return (*basic[2:], *more[1:], new[0], new[3], extended[2], saved)


def has_x86_feature(name: str) -> bool:
    """For the features that make up the levels of x86-64, by LLVM's names."""
    words, (word, bit), registers = feature_words(), _BITS[name], _REGISTERS_NEEDED.get(name, 0)
    return bool(words[word] >> bit & 1) and words[_SAVED] & registers == registers
