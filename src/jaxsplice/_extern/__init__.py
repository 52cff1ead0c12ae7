"""`js.extern`: reads a C function's prototype, checks it, and compiles a caller for it."""

from jaxsplice._extern.api import extern

__all__ = ["extern"]
