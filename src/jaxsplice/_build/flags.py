"""Reads the compiler flags that a user gave."""

import os
import re
from collections.abc import Iterator, Sequence

HEADER_FOLDER_OPTIONS = "-I|-iquote|-isystem|-idirafter"
PATH_OPTIONS = f"{HEADER_FOLDER_OPTIONS}|-L|-include|-imacros"

_NVCC_SWITCHES = (
    "use_fast_math|lineinfo|generate-line-info|G|device-debug|expt-[a-z-]+|extended-lambda"
    "|allow-unsupported-compiler|res-usage|resource-usage|extra-device-vectorization|restrict"
)
_NVCC_OPTIONS = (
    "arch|gpu-architecture|code|gpu-code|gencode|generate-code|maxrregcount|Xptxas|ptxas-options"
    "|Xcompiler|compiler-options|Xcudafe|Xfatbin|fmad|ftz|prec-div|prec-sqrt|diag-suppress|ccbin"
    "|default-stream|threads"
)


def values(flags: Sequence[str], options: str) -> Iterator[str]:
    """What follows each use of an option, in the same flag or the next. `options` is a regex."""
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        if match := re.fullmatch(f"(?:{options})(.*)", flag, re.DOTALL):
            yield match[1] or following


def for_host(flags: Sequence[str]) -> Iterator[str]:
    """The flags that the CPU's compiler may see: all but those that only nvcc knows."""
    words = iter(flags)
    for flag in words:
        if re.fullmatch(f"--?(?:{_NVCC_OPTIONS})", flag):
            next(words, None)
        elif not re.fullmatch(f"--?(?:{_NVCC_SWITCHES}|(?:{_NVCC_OPTIONS})=.*)", flag):
            yield flag


def without_folders(flags: Sequence[str]) -> Iterator[str]:
    """The flags as they would be wherever the project is: with no folder in any path.

    A macro's value stays whole, because the code can read it.
    """
    words = iter(flags)
    for flag in words:
        if match := re.fullmatch(f"({PATH_OPTIONS})(.*)", flag, re.DOTALL):
            if not match[2]:
                next(words, None)
            yield match[1]
        elif flag.startswith(("-D", "-Wp,", "-Xcompiler", "--compiler-options", "--define")):
            yield flag
            if flag == "-D":
                yield next(words, "")
        elif os.path.isabs(flag):
            yield os.path.basename(flag) if os.path.isfile(flag) else ""
        else:
            yield re.sub(r"(?<=[,=])/[^,=]*", "", flag)


def uses_openmp(flags: Sequence[str]) -> bool:
    return any(re.fullmatch(r"-fopenmp(=\w+)?", flag) for flag in flags)


def for_toolchain(flags: Sequence[str]) -> tuple[str, ...]:
    """Those that choose the standard library."""
    return tuple(f for f in flags if f.startswith(("-stdlib=", "--sysroot=", "--gcc-toolchain=")))
