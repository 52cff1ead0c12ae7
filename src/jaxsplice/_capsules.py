"""Reads and makes PyCapsules, in which extension modules pass C pointers around."""

import ctypes

# These are our own copies of the functions: other libraries share, and set, the prototypes of
# ctypes.pythonapi's attributes.
_get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def name_of(capsule: object) -> bytes | None:
    return _get_name(capsule)


def address_in(capsule: object) -> int:
    return _get_pointer(capsule, name_of(capsule))


def wrap(address: int, name: bytes) -> object:
    """A new capsule. It does not copy `name`, which must outlive it."""
    return _new(address, name, None)
