"""`js.extern`: a plain C function as an op."""

from typing import Any

from jaxsplice._build import foreign, prototype
from jaxsplice._kernels.native import NativeKernel
from jaxsplice._ops.op import Op
from jaxsplice._signature import parse

# A compiled program may call a function at any later time, so its owner is never released.
_owners: dict[int, Any] = {}


def extern(signature: str, function: Any, parallel: bool = False) -> Op:
    """Binds a C function that does not need the GIL.

    The function receives the arguments in order (scalars by value, arrays as pointers), a pointer
    for each result, then each named size as `int64_t` in order of first appearance. A lone scalar
    result is its return value. Where `function` knows its prototype, a mismatch is refused.

    Args:
        signature: As for `js.native`, with no type variables. The name is optional.
        function: A ctypes or cffi function, a `numba.cfunc`, a Cython capsule, or an address.
        parallel: Whether several threads may be inside the function at once.

    Example:
        >>> import ctypes
        >>> cbrt = js.extern("(x: f32) -> f32", ctypes.CDLL("libm.so.6").cbrtf)
        >>> print(cbrt(jnp.array([8.0, 27.0])))
        [2. 3.]
    """
    found = prototype.inspect(function)
    name = found.name if found.name and found.name.isidentifier() else "extern"
    parsed = parse(signature, name=name)
    foreign.check(parsed, found)
    key, caller = foreign.build_caller(parsed, found)
    _owners[id(function)] = function
    kernel = NativeKernel(
        parsed,
        key=key,
        addresses={(): caller},
        # Functions of one C library often share its global state.
        serial=None if parallel else f"extern {found.home}",
        data=found.address,
        exportable=False,
    )
    return Op(kernel)
