"""Python functions as kernels."""

import hashlib
from collections.abc import Callable
from typing import Any

from jaxsplice import _jax, _runtime
from jaxsplice._errors import SignatureError
from jaxsplice._kernels import handlers
from jaxsplice._kernels.kernel import Access, Kernel, Target, unique_key
from jaxsplice._kernels.views import Checker
from jaxsplice._signature import Signature, Statics, Variant


class HostKernel(Kernel):
    """A Python function that the runtime calls with NumPy views of XLA's buffers."""

    contiguous = False
    is_python = True

    def __init__(
        self,
        signature: Signature,
        function: Callable[..., Any],
        *,
        out: bool = False,
        copy: bool = False,
        access: Any = Access.NONE,
    ) -> None:
        super().__init__(signature, access)
        _jax.HOST_GUARD.works_or_warns()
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
        dtypes = tuple(signature.dtype(array, variant).value for array in arrays)
        choice = hashlib.sha256(f"{[d.name for d in variant]} {statics!r}".encode()).hexdigest()
        key = f"{self.key}/{choice[:32]}"
        keywords = (*statics, "out") if self.out else tuple(statics)
        registration = _runtime.add_host(
            key,
            self.layout(variant),
            self.out,
            self.copy,
            signature.returns_tuple,
            [array.fortran for array in arrays],
            (self.function, dtypes, keywords, (*statics.values(),), Checker(signature, self.out)),
        )
        return Target(handlers.CPU, key, registration=registration)


def name_of(function: Callable[..., Any]) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return str(name).strip("<>")
