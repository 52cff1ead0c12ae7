"""The exceptions that jaxsplice raises."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Error(Exception):
    """The base of every error that jaxsplice raises itself.

    A failure inside a running kernel or host function arrives as JAX's own error instead.

    Example:
        >>> try:
        ...     js.host("(x: f33)")(print)
        ... except js.Error as error:
        ...     print(type(error).__name__)
        SignatureError
    """

    __module__ = "jaxsplice"


class SignatureError(Error, TypeError):
    """A signature is malformed, or a call or a rule does not fit it.

    Example:
        >>> norm = js.host("norm(x: f32[3]) -> f32")(np.linalg.norm)
        >>> norm(jnp.ones(4))
        Traceback (most recent call last):
        jaxsplice.SignatureError: norm: 'x' has size 4 on axis 0, but needs 3 (x: f32[3])...
    """

    __module__ = "jaxsplice"


class BuildError(Error):
    """Native code could not be compiled, linked or loaded.

    Example:
        >>> try:
        ...     js.native("void one(float& y) { y = oops; }", "one() -> f32")
        ... except js.BuildError as error:
        ...     print("oops" in str(error))
        True
    """

    __module__ = "jaxsplice"


def reported(title: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls into the runtime, and raises what C++ throws as an Error that starts with `title`."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        raise Error(f"{title}: {error}") from None
