"""Python functions as kernels."""

import functools
import gc
import hashlib
import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxsplice import _runtime
from jaxsplice._errors import SignatureError
from jaxsplice._jax import traces
from jaxsplice._jax.features import HOST_GUARD
from jaxsplice._kernels import handlers
from jaxsplice._kernels.kernel import Access, Kernel, Target, unique_key
from jaxsplice._kernels.views import Checker, Describer
from jaxsplice._signature import Signature, Statics, Variant


class HostKernel(Kernel):
    """A Python function that the runtime calls with NumPy views of XLA's buffers."""

    contiguous = False

    def __init__(
        self,
        signature: Signature,
        function: Callable[..., object],
        *,
        out: bool = False,
        copy: bool = False,
        access: Access = Access.NONE,
    ) -> None:
        super().__init__(signature, access)
        prepare_for_host_calls()
        if out and not signature.results:
            raise SignatureError(f"{signature.title}: out=True needs a result ({signature})")
        if out and any(static.name == "out" for static in signature.statics):
            raise SignatureError(f"{signature.title}: with out=True, no static can be named 'out'")
        self.function, self.out, self.copy = function, bool(out), bool(copy)
        self.key = unique_key(signature.text)

    def target(self, variant: Variant, statics: Statics, platform: str) -> Target | None:
        if platform != "cpu":
            return None
        signature = self.signature
        arrays = [*signature.arguments, *(r for r in signature.results if r.in_place is None)]
        return register(
            self.key,
            f"{[dtype.name for dtype in variant]} {statics.key}",
            self.function,
            self.layout(variant),
            dtypes=[signature.dtype(array, variant).value for array in arrays],
            fortran=[array.fortran for array in arrays],
            statics=statics,
            checker=Checker(signature, self.out),
            out=self.out,
            copy=self.copy,
            returns_tuple=signature.returns_tuple,
        )


def register(
    key: str,
    choice: str,
    function: Callable[..., object],
    layout: _runtime.Layout,
    *,
    dtypes: Sequence[np.dtype],
    fortran: Sequence[bool],
    statics: Mapping[str, object],
    checker: Describer,
    out: bool = False,
    copy: bool = False,
    returns_tuple: bool = False,
) -> Target:
    """Tells the runtime of a function. `choice` sets this use apart from others of `key`."""
    key = f"{key}/{hashlib.sha256(choice.encode()).hexdigest()[:32]}"
    registration = _runtime.add_host(
        key,
        layout=layout,
        function=function,
        dtypes=tuple(dtypes),
        fortran=fortran,
        keyword_names=(*statics, "out") if out else tuple(statics),
        keyword_values=tuple(statics.values()),
        checker=checker,
        out=out,
        copy=copy,
        returns_tuple=returns_tuple,
    )
    return Target(handlers.CPU, key, registration=registration)


def prepare_for_host_calls() -> None:
    _set_up()
    HOST_GUARD.works_or_warns()


@functools.cache
def _set_up() -> None:
    if guard := traces.host_guard():
        _runtime.set_jax_guard(guard)
    if sys.version_info < (3, 12):
        # The runtime asks the main thread to release the functions of dropped programs. Python
        # 3.11 may not notice such a request from another thread for a long time.
        gc.callbacks.append(functools.partial(lambda run, *_: run(), _runtime.release_pending))


def name_of(function: Callable[..., object]) -> str:
    """A function's name in messages. It sees through functools.partial."""
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return str(name).strip("<>")
