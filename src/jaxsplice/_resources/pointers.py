"""Finds the C++ object behind a Python one."""

import ctypes

from jaxsplice import _capsules
from jaxsplice._errors import SignatureError

_CONDUIT = "_pybind11_conduit_v1_"  # The method by which pybind11 gives out pointers.
_TYPE_INFO = b"St9type_info"  # typeid(std::type_info).name(). A capsule does not copy its name.

# pybind11 answers only a caller that names the C++ ABI it was built for. These are its names for
# the ABIs that share our object layout: those of pybind11 3, then those of 2.13.
_ABIS = [
    b"system_libstdcpp_gxx_abi_1xxx_use_cxx11_abi_1",
    b"system_libcpp_abi1",
    *(
        f"_{compiler}_{library}_cxxabi{version}".encode()
        for compiler, library in [("gcc", "libstdcpp"), ("clang", "libstdcpp"), ("clang", "libcpp")]
        for version in range(1002, 1030)
    ),
]


def address_of(title: str, pointer: object, type_info: int | None) -> int:
    """The address that `adopt` was given. `type_info` is that of the class, if it has one."""
    if hasattr(type(pointer), _CONDUIT) and type_info:
        pointer = _from_pybind11(title, pointer, type_info)
    if _capsules.is_capsule(pointer):
        address = _capsules.address_in(pointer)
    elif isinstance(pointer, ctypes.c_void_p | ctypes._Pointer):
        address = ctypes.cast(pointer, ctypes.c_void_p).value or 0
    elif isinstance(pointer, int) and not isinstance(pointer, bool):
        address = pointer
    else:
        raise SignatureError(
            f"{title}: needs an object from pybind11 2.13.6 or later, a capsule, a ctypes pointer"
            f" or an address, not {type(pointer).__name__}. For other bindings, pass the"
            " C++ address and owner=the_object"
        )
    if not 4096 <= address < 2**64:
        raise SignatureError(f"{title}: {address} is not the address of an object")
    return int(address)


def _from_pybind11(title: str, instance: object, type_info: int) -> object:
    """A capsule of the C++ object. pybind11 checks its type, and adjusts for a base class."""
    wanted = _capsules.wrap(type_info, _TYPE_INFO)
    conduit = getattr(instance, _CONDUIT)
    for abi in _ABIS:
        capsule = conduit(abi, wanted, b"raw_pointer_ephemeral")
        if capsule is not None:
            return capsule
    raise SignatureError(
        f"{title}: this {type(instance).__name__} does not hold the C++ class that the library"
        " declares, or was built for another C++ standard library"
    )
