"""`js.value`: Python classes as values."""

import inspect
import sys
from collections.abc import Callable
from typing import TypeVar, cast

from jaxsplice._errors import SignatureError
from jaxsplice._kernels.python import HostKernel
from jaxsplice._kernels.python_value import HostConstructor
from jaxsplice._resources.python import marked_methods
from jaxsplice._signature import Signature, TypeChoices, parse_value
from jaxsplice._signature.order import warn_if_python_swapped
from jaxsplice._values.classes import value_class
from jaxsplice._values.pickling import Recipe, ValueClass, as_copy, found_at, send_by_recipe

T = TypeVar("T")

_defined_here: dict[tuple[type, Signature], ValueClass] = {}


def value(signature: str, types: TypeChoices | None = None) -> Callable[[type[T]], type[T]]:
    """Makes a Python class a value: an immutable object that is prepared from arrays.

    Calling the result gives a pytree of those arrays, anywhere, even under `jit` and `vmap`. Its
    methods marked with `js.method` are pure ops. The object itself is built when a method first
    needs it, and is then found again by the contents of the arrays. So `__init__` must depend only
    on its arguments, which are copies that it may keep, and no method may change the object.

    Args:
        signature: The parameters of `__init__` after `self`: arrays, then static keywords. The
            methods share its sizes and type variables.
        types: The choices for each type variable, here and in the methods.

    Example:
        >>> @js.value("(a: T[n, n])")
        ... class Inverse:
        ...     def __init__(self, a):
        ...         self.inverse = np.linalg.inv(a)
        ...     @js.method("(b: T[n]) -> T[n]")
        ...     def solve(self, b):
        ...         return self.inverse @ b
        >>> print(jax.jit(lambda a, b: Inverse(a).solve(b))(4 * jnp.eye(2), jnp.ones(2)))
        [0.25 0.25]
    """
    if callable(signature):
        raise SignatureError("js.value needs a signature first, as in @js.value('(a: f32[n])')")
    parse_value(signature, types, name="value")  # A mistake is reported here, as by js.host.

    def decorate(cls: type[T]) -> type[T]:
        if not isinstance(cls, type):
            raise SignatureError(f"js.value decorates a class, not {type(cls).__name__}")
        parsed = parse_value(signature, types, name=cls.__name__)
        if parsed.name != cls.__name__:
            raise SignatureError(f"{cls.__name__}: its signature names it {parsed.name}")
        _check_constructor(cls, parsed)
        warn_if_python_swapped(parsed, cls)
        for each in marked_methods(cls, parsed, types):
            warn_if_python_swapped(each.signature, each.function)
        made = _defined_here[cls, parsed] = _python_value(cls, parsed, types, _lends_its_name(cls))
        # A value is made with the arguments of the class, and has its methods.
        return cast(type[T], made)

    return decorate


def _python_value(
    cls: type, signature: Signature, types: TypeChoices | None, importable: bool
) -> ValueClass:
    constructor = HostConstructor(signature, cls)
    kernels = [
        HostKernel(each.signature, each.function, each.options, constructor=constructor)
        for each in marked_methods(cls, signature, types)
    ]
    module, name = cls.__module__, cls.__qualname__
    made = value_class(
        signature, cls, kernels, __doc__=cls.__doc__, __module__=module, __qualname__=name
    )

    def recipe() -> Recipe:
        if found_at(module, name) is made:  # The decorator took the name of the user's class.
            cls.__qualname__ = f"{name}._code"
        return _unpickled, (cls, signature, types)

    if not importable:
        send_by_recipe(made, recipe)
    return made


def _unpickled(cls: type, signature: Signature, types: TypeChoices | None) -> ValueClass:
    return _defined_here.get((cls, signature)) or as_copy(
        _python_value(cls, signature, types, importable=False)
    )


def _lends_its_name(cls: type) -> bool:
    """Whether the decorator's result is about to get a name that another process can import."""
    module, name = cls.__module__, cls.__qualname__
    is_global = module != "__main__" and module in sys.modules and "<locals>" not in name
    return is_global and found_at(module, name) is not cls


def _check_constructor(cls: type, signature: Signature) -> None:
    try:
        own = inspect.signature(cls)
    except ValueError:  # A built-in base has no signature to check.
        return
    try:
        own.bind(*signature.parameters, **{static.name: None for static in signature.keywords})
    except TypeError as error:
        raise SignatureError(
            f"{signature.name}: its constructor takes {own}, and so cannot be called as"
            f" {signature}: {error}"
        ) from None
