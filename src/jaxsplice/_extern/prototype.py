"""The address of a foreign function and, where its object knows it, its C prototype."""

import ctypes
import dataclasses
import numbers
import re
import sys
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from jaxsplice import _capsules
from jaxsplice._errors import SignatureError
from jaxsplice._os import system
from jaxsplice._signature import DType
from jaxsplice._signature.types import BY_NUMPY


@dataclass(frozen=True)
class CType:
    """A C type, as far as the function's object describes it."""

    text: str
    element: DType | None = None  # None if it is not known, as for `void*` or a typedef.
    pointer: bool = False
    void: bool = False
    foreign: bool = False  # Known to be something that no signature can describe.


VOID = CType("void", void=True)
DEFAULT_RESTYPE = CType("c_int (the default restype)", DType.i32)


@dataclass(frozen=True)
class Foreign:
    """A C function: its address, and as much of its prototype as is known."""

    address: int
    name: str | None = None
    returns: CType | None = None  # None where it is not known.
    parameters: tuple[CType, ...] | None = None
    dispatches: bool = False  # A Cython `cpdef` function, which takes one more int.
    home: str = ""  # Equal for the functions of one library.


# As C, cffi, Cython and Numba spell them, on a 64-bit Unix.
_SPELLINGS = {
    DType.bool: "bool,_Bool,npy_bool",
    DType.i8: "signed char,int8_t,int8",
    DType.i16: "short,int16_t,int16",
    DType.i32: "int,int32_t,int32",
    DType.i64: "long,long long,int64_t,int64,ssize_t,Py_ssize_t,ptrdiff_t,intptr_t,PY_LONG_LONG",
    DType.u8: "unsigned char,uint8_t,uint8",
    DType.u16: "unsigned short,uint16_t,uint16",
    DType.u32: "unsigned,unsigned int,uint32_t,uint32",
    DType.u64: "unsigned long,unsigned long long,uint64_t,uint64,size_t,uintptr_t",
    DType.f32: "float,float32,float32_t",
    DType.f64: "double,float64,float64_t",
    DType.c64: "float _Complex,_cffi_float_complex_t,__pyx_t_float_complex,complex64",
    DType.c128: "double _Complex,_cffi_double_complex_t,__pyx_t_double_complex,complex128",
}
_BY_SPELLING = {text: dtype for dtype, texts in _SPELLINGS.items() for text in texts.split(",")}
_DISPATCH = "int __pyx_skip_dispatch"


def plain_char() -> DType:
    """What a C `char` is here. It has a sign everywhere but in Linux on Arm."""
    return DType.u8 if system.this_cpu().machine == "aarch64" else DType.i8


def inspect(function: Any) -> Foreign:
    """Reads any object that `js.extern` takes. Most come from optional, untyped packages."""
    kind = type(function)
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        found = _from_ctypes(function)
    elif isinstance(function, ctypes.c_void_p):
        found = Foreign(function.value or 0)
    elif isinstance(function, numbers.Integral) and not isinstance(function, bool):
        found = Foreign(int(function))
    elif _capsules.is_capsule(function):
        found = _from_capsule(function)
    elif kind.__name__ == "LowLevelCallable":
        return inspect(function.function)
    elif "_cffi_backend" in (kind.__module__, type(getattr(function, "__self__", 0)).__module__):
        found = _from_cffi(function)
    elif kind.__module__.startswith("numba") and hasattr(function, "address"):
        found = _from_numba(function)
    else:
        raise SignatureError(
            "js.extern takes a ctypes or cffi function, a numba.cfunc, a Cython capsule from"
            f" module.__pyx_capi__, or an address; this is a {kind.__name__}. For a Python"
            " function use js.host"
        )
    if (home := system.home_of_code(found.address)) is None:
        raise SignatureError(f"js.extern: there is no function at the address {found.address:#x}")
    return dataclasses.replace(found, home=home)


def _spelled(text: str) -> CType:
    bare = " ".join(re.sub(r"\b(const|volatile|restrict)\b|\*", " ", text).split())
    bare = re.sub(r"^__pyx_t_5numpy_|^npy_(?!bool)", "", bare)
    stars = text.count("*")
    if bare in ("void", "none") and not stars:
        return VOID
    foreign = stars > 1 or bare in ("PyObject", "long double", "__Pyx_memviewslice", "...")
    foreign |= bare.startswith(("struct ", "array(")) and not stars
    element = plain_char() if bare == "char" else _BY_SPELLING.get(bare)
    return CType(text.strip(), element, stars > 0, foreign=foreign)


def _from_capsule(capsule: object) -> Foreign:
    name, address = _capsules.name_of(capsule), _capsules.address_in(capsule)
    match = re.fullmatch(r"([^()]+)\(([^()]*)\)", (name or b"").decode(errors="replace"))
    if match is None:
        return Foreign(address)
    listed = [text.strip() for text in match[2].split(",") if text.strip() not in ("", "void")]
    parameters = tuple(_spelled(text) for text in listed if text != _DISPATCH)
    return Foreign(address, None, _spelled(match[1]), parameters, _DISPATCH in listed)


def _from_cffi(function: Any) -> Foreign:
    ffi = sys.modules["_cffi_backend"].FFI()
    name = getattr(function, "__name__", None)
    if not isinstance(function, ffi.CData):  # A function of a compiled module.
        function = ffi.addressof(function.__self__, name)
    kind = ffi.typeof(function)
    if kind.kind not in ("function", "pointer"):
        raise SignatureError(f"js.extern takes a function, and this is a cffi '{kind.cname}'")
    address = int(ffi.cast("uintptr_t", function))
    if kind.kind == "pointer":
        return Foreign(address)
    listed = [each.cname for each in kind.args]
    if kind.cname.endswith("...)"):
        listed.append("...")
    return Foreign(address, name, _spelled(kind.result.cname), tuple(map(_spelled, listed)))


def _from_numba(function: Any) -> Foreign:
    # The public `.ctypes` cannot describe complex numbers.
    name, signature = getattr(function, "__name__", None), getattr(function, "_sig", None)
    if signature is None:
        return Foreign(function.address, name)
    returns, *listed = (_spelled(str(each)) for each in (signature.return_type, *signature.args))
    if any(each.element is DType.c64 and not each.pointer for each in (returns, *listed)):
        raise SignatureError(
            "js.extern: Numba does not pass a complex64 by value as C does; use an array, c64[1]"
        )
    return Foreign(function.address, name, returns, tuple(listed))


def _from_ctypes(function: Any) -> Foreign:
    if function._flags_ & ctypes._FUNCFLAG_PYTHONAPI:  # type: ignore[attr-defined]
        raise SignatureError(
            "js.extern runs a function without the GIL, but one from PyDLL or PYFUNCTYPE needs it;"
            " use CDLL, or js.host"
        )
    # A library's functions say that they return int until they are told otherwise.
    told = function.restype is not ctypes.c_int or hasattr(type(function), "_argtypes_")
    unsure = function.argtypes is not None and not told
    return Foreign(
        ctypes.cast(function, ctypes.c_void_p).value or 0,
        getattr(function, "__name__", None),
        _ctypes_type(function.restype) if told else DEFAULT_RESTYPE if unsure else None,
        None if function.argtypes is None else tuple(map(_ctypes_type, function.argtypes)),
    )


def _ctypes_type(kind: object) -> CType:
    if kind is None:
        return VOID
    text = getattr(kind, "__name__", str(kind))
    if hasattr(kind, "_dtype_"):  # From numpy.ctypeslib.ndpointer.
        return CType(text, BY_NUMPY.get(kind._dtype_), pointer=True)
    if not isinstance(kind, type):
        return CType(text)
    if issubclass(kind, ctypes.c_void_p | ctypes.c_char_p):
        return CType(text, plain_char() if kind is ctypes.c_char_p else None, pointer=True)
    if issubclass(kind, ctypes._Pointer | ctypes.Array):
        inner = cast(type, kind._type_)
        target = _ctypes_type(inner)
        indirect = target.pointer and not issubclass(inner, ctypes.Array)
        return CType(text, target.element, pointer=True, foreign=indirect)
    if issubclass(kind, ctypes._SimpleCData):
        element = plain_char() if kind is ctypes.c_char else BY_NUMPY.get(np.dtype(kind))
        return CType(text, element, foreign=element is None)
    return CType(text, foreign=True)
