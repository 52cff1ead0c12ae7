"""Turns flags for GCC's command line into those of `clang -cc1`, which the wheel takes."""

import os
import re
from collections.abc import Iterator, Sequence

from jaxsplice._build.flags import HEADER_FOLDER_OPTIONS, values
from jaxsplice._build.request import Math
from jaxsplice._os import system

_COMMON = (
    *("-fgnuc-version=4.2.1", "-pic-level", "2", "-funwind-tables=2", "-fexceptions"),
    *("-w", "-ferror-limit", "3"),
    # Every CPU gets the same code from Enzyme, which cannot read vector intrinsics.
    *("-U__MMX__", "-U__SSE__", "-U__SSE2__", "-U__ARM_NEON", "-DEIGEN_DONT_VECTORIZE"),
    # Loops are vectorised later, for the real CPU, when ir.py has lifted this.
    "-no-implicit-float",
    # Short loops are unrolled before Enzyme runs, so that their arrays need no cache.
    "-funroll-loops",
    # The usual product of complex numbers calls a library function.
    "-complex-range=improved",
    # hazards.py must find every store to a global.
    "-fkeep-persistent-storage-variables",
    # No loop may become a memmove, whose gradient Enzyme gets wrong where the two sides overlap.
    *("-fno-builtin-memcpy", "-fno-builtin-memmove"),
    # js_enzyme/exits.h renames these, which Clang would otherwise ignore.
    *("-fno-builtin-abort", "-fno-builtin-exit"),
    *("-D__builtin_abort=js_kept_abort", "-D__builtin_exit=js_kept_exit"),
    # Enzyme would make such a function's derivative both noinline and always inline, and abort.
    *("-Dnoinline=__unused__", "-D__noinline__=__unused__"),
)
C = (*_COMMON, "-x", "c", "-std=gnu17")
CXX = (*_COMMON, "-std=c++17", "-fcxx-exceptions", "-fvisibility=hidden")
WITH_LINES = ("-debug-info-kind=line-tables-only", "-dwarf-version=5")

MATH = {
    Math.STRICT: ("-ffp-contract=off",),
    Math.VECTOR: ("-ffp-contract=fast",),
    Math.FAST: ("-ffp-contract=fast", "-mreassociate", "-fno-signed-zeros"),
}

_WITH_VALUE = re.compile(rf"(-D|-U|{HEADER_FOLDER_OPTIONS}|-include|-imacros)(.*)", re.DOTALL)
# The switches that change what a program means. The rest only tune it, or are for the linker.
_SAME = re.compile(
    r"-std=.*|-f(wrapv|no-rtti|short-enums|short-wchar|no-builtin(-\w+)?|char8_t|ms-extensions)"
    r"|-f(pack-struct|template-depth|constexpr-depth)=\d+"
)
_RENAMED = {
    "-fno-strict-aliasing": "-relaxed-aliasing",
    "-fno-strict-overflow": "-fwrapv",
    "-fpack-struct": "-fpack-struct=1",
    "-fsingle-precision-constant": "-cl-single-precision-constant",
}


def translated(flags: Sequence[str], *, is_c: bool) -> Iterator[str]:
    if _has_unsigned_char(flags):
        yield "-fno-signed-char"
    words = iter(each for flag in flags for each in _unwrapped(flag))
    for flag in words:
        if match := _WITH_VALUE.fullmatch(flag):
            option, value = match[1], match[2] or next(words, "")
            is_path = option not in ("-D", "-U") and os.path.exists(value)
            yield from (option, os.path.abspath(value) if is_path else value)
        elif flag.startswith("-std=") and is_c == ("++" in flag):
            continue
        elif _SAME.fullmatch(flag) or flag in _RENAMED:
            yield _RENAMED.get(flag, flag)


def _has_unsigned_char(flags: Sequence[str]) -> bool:
    """Whether `char` is unsigned, as on Arm. Enzyme's Clang has no driver to tell it so."""
    chosen = [flag for flag in flags if re.fullmatch(r"-f(no-)?(un)?signed-char", flag)]
    if chosen:
        return chosen[-1] in ("-funsigned-char", "-fno-signed-char")
    return system.this_cpu().machine == "aarch64"


def _unwrapped(flag: str) -> list[str]:
    return flag.split(",")[1:] if flag.startswith("-Wp,") else [flag]


def cpu(flags: Sequence[str]) -> str:
    """LLVM's name for the CPU that the flags choose, or "native"."""
    name = ["", *values(flags, "-march=|-mcpu=")][-1]
    return "generic" if name.startswith("armv") or not name else name
