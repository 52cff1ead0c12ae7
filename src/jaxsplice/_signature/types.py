"""The element types that a signature can name."""

import enum

import ml_dtypes
import numpy as np


class Kind(enum.IntEnum):
    """A family of types. A weakly typed value adapts to its own kind and to the later ones."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


class DType(enum.Enum):
    """An element type. Its `name` is its spelling in a signature, and its `value` NumPy's dtype."""

    bool = np.dtype(np.bool_)
    i8 = np.dtype(np.int8)
    i16 = np.dtype(np.int16)
    i32 = np.dtype(np.int32)
    i64 = np.dtype(np.int64)
    u8 = np.dtype(np.uint8)
    u16 = np.dtype(np.uint16)
    u32 = np.dtype(np.uint32)
    u64 = np.dtype(np.uint64)
    f16 = np.dtype(np.float16)
    bf16 = np.dtype(ml_dtypes.bfloat16)
    f32 = np.dtype(np.float32)
    f64 = np.dtype(np.float64)
    c64 = np.dtype(np.complex64)
    c128 = np.dtype(np.complex128)

    @property
    def kind(self) -> Kind:
        by_code = {"b": Kind.BOOL, "i": Kind.INTEGER, "u": Kind.INTEGER, "c": Kind.COMPLEX}
        return by_code.get(self.value.kind, Kind.FLOAT)


NEEDS_X64 = frozenset({DType.i64, DType.u64, DType.f64, DType.c128})
COMPLEX_OF = {DType.f32: DType.c64, DType.f64: DType.c128}
REAL_OF = {complex_: real for real, complex_ in COMPLEX_OF.items()}
BY_NUMPY = {dtype.value: dtype for dtype in DType}


def spell(dtype: object) -> str:
    """A NumPy or JAX dtype as a signature writes it, if it can."""
    return BY_NUMPY[dtype].name if dtype in BY_NUMPY else str(dtype)
