"""What this process can run, and putting machine code where it can."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cache
from importlib import import_module

_CACHE_LINE = 64
# Linux lets a process use AMX after arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
_ASK_FOR_TILES = 158, 0x1023, 18


class InstructionSet(IntEnum):
    """Each can also run the code for those before it."""

    NONE = 0
    AVX2 = 1
    AVX512 = 2
    AVX512_BF16 = 3
    AMX = 4

    @property
    def multiplies_bfloat16(self) -> bool:
        return self >= InstructionSet.AVX512_BF16


@cache
def instruction_set() -> InstructionSet:
    """The best that this process can use. NPY_DISABLE_CPU_FEATURES lowers it, as for NumPy."""
    has = import_module("numpy._core._multiarray_umath").__cpu_features__
    # NumPy has had names for x86-64's levels since 2.4.
    level_3 = has.get("X86_V3", has["AVX2"] and has["FMA3"] and has["F16C"])
    if sys.platform != "linux" or sys.maxsize < 2**32 or not level_3:
        return InstructionSet.NONE
    try:
        _executable(bytes(1))
    except OSError:
        # A security policy may forbid generated code.
        return InstructionSet.NONE
    if not has["AVX512_SKX"]:
        return InstructionSet.AVX2
    # Before 2.4, NumPy names these instructions only as a part of Sapphire Rapids.
    if not has.get("AVX512BF16", has["AVX512_SPR"]):
        return InstructionSet.AVX512
    has_tiles = has["AVX512_SPR"] and _c_library().syscall(*map(ctypes.c_long, _ASK_FOR_TILES)) == 0
    return InstructionSet.AMX if has_tiles else InstructionSet.AVX512_BF16


def loaded(code: Iterable[bytes]) -> list[Callable[..., object]]:
    """A function for each piece of code. Calls release the GIL, so the watchdog goes on."""
    padded = [each + bytes(-len(each) % _CACHE_LINE) for each in code]
    if not padded:
        return []
    pages, address = _executable(b"".join(padded))
    functions: list[Callable[..., object]] = []
    for each in padded:
        functions.append(ctypes.CFUNCTYPE(None)(address))
        vars(functions[-1])["pages"] = pages
        address += len(each)
    return functions


@cache
def powf_address() -> int:
    """Of the function that NumPy's scalars use too, so that both give the same bits."""
    return ctypes.cast(_c_library().powf, ctypes.c_void_p).value or 0


@cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL("libm.so.6", use_errno=True)


def _executable(code: bytes) -> tuple[mmap.mmap, int]:
    """Pages that hold the code and can no longer be written, and their address."""
    pages = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
    pages.write(code)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    place = ctypes.c_void_p(address), ctypes.c_size_t(len(code))
    if _c_library().mprotect(*place, mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return pages, address
