"""C++, CUDA and Python code as first-class JAX operations, from one signature."""

import importlib as _importlib
import typing as _typing

from jaxsplice import _compat  # noqa: F401  (it refuses a JAX that is too old)
from jaxsplice._callback import pure_callback
from jaxsplice._errors import BuildError, Error, SignatureError
from jaxsplice._host import host
from jaxsplice._kernels.handlers import export_checks
from jaxsplice._native import native
from jaxsplice._ops import Op
from jaxsplice._relink import relink
from jaxsplice._shipping import load, save
from jaxsplice._state import jit, method, resource, sync, tap

__all__ = [
    "BuildError",
    "Error",
    "Op",
    "SignatureError",
    "check",
    "export_checks",
    "extern",
    "host",
    "jit",
    "load",
    "method",
    "native",
    "pure_callback",
    "relink",
    "resource",
    "save",
    "sync",
    "tap",
]

# Most programs use none of these, and should not pay for importing them.
if _typing.TYPE_CHECKING:
    from jaxsplice import embedding  # noqa: F401
    from jaxsplice._check import check
    from jaxsplice._extern import extern
else:

    def __getattr__(name):
        if name == "embedding":
            return _importlib.import_module("jaxsplice.embedding")
        if name in ("check", "extern"):
            return getattr(_importlib.import_module(f"jaxsplice._{name}"), name)
        raise AttributeError(f"module 'jaxsplice' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__, "embedding"})
