"""The compiler flags that each choice of `math=` stands for."""

from dataclasses import dataclass

from jaxsplice._build.compile.headers import INCLUDE
from jaxsplice._build.request import Math

# Left to itself, GCC fuses different multiply-adds in a loop's vector body and in its tail, and an
# item's last bit then depends on its place. `on` leaves the choice to the source's expressions.
_VECTOR = ("-ffp-contract=on", "-isystem", str(INCLUDE / "jaxsplice" / "math" / "standard"))
# Neither compiler reorders a sum while it must keep the sign of a zero.
_REORDER = ("-fassociative-math", "-fno-signed-zeros")


@dataclass(frozen=True)
class Tuning:
    """Flags that only one family of compilers knows."""

    gcc: tuple[str, ...]
    clang: tuple[str, ...]


def for_kernels(math: Math) -> tuple[str, ...]:
    """For the file that has the kernels and their loops."""
    return (*(() if math is Math.STRICT else _VECTOR), *for_sources(math))


def for_sources(math: Math) -> tuple[str, ...]:
    """For the files of `sources=`, which keep the C library's functions."""
    return _REORDER if math is Math.FAST else ()


def tuning(math: Math) -> Tuning | None:
    if math is Math.STRICT:
        return None
    # These keep the order of a sum from depending on an array's address or a vector's width.
    steady = ("--param=vect-max-peeling-for-alignment=0", "--param=tree-reassoc-width=1")
    # Clang finds a function that holds one of ours too long to inline, and so to vectorise.
    return Tuning(steady if math is Math.FAST else (), ("-mllvm", "-inline-threshold=1500"))
