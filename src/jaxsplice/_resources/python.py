"""Python classes as resources."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeVar, cast

from jaxsplice._errors import SignatureError
from jaxsplice._kernels.kernel import Access, unique_key
from jaxsplice._kernels.python import HostKernel, HostOptions, check_parameters
from jaxsplice._resources.handle import Handle, handle_class
from jaxsplice._resources.lifetime import Instance
from jaxsplice._signature import Signature, parse
from jaxsplice._signature.order import warn_if_python_swapped
from jaxsplice._signature.parse import TypeChoices

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")

_MARK = "_jaxsplice_method"


@dataclass(frozen=True)
class _Declared:
    """The arguments of `js.method`, until `js.resource` or `js.value` reads them."""

    signature: str
    types: TypeChoices | None
    options: HostOptions
    const: bool


def method(
    signature: str,
    types: TypeChoices | None = None,
    out: bool = False,
    copy: bool = False,
    *,
    const: bool = False,
    calls_jax: bool = False,
) -> Callable[[F], F]:
    """Marks a method of a `js.resource` or `js.value` class as an op.

    The signature leaves out `self`. `const=True` declares a read: reads may run together, and batch
    like any op. A value's methods are always reads. The other options are as for `js.host`.

    Example:
        >>> @js.resource
        ... class Scale:
        ...     factor = 3
        ...     @js.method("(x: f32[...]) -> f32[...]", const=True)
        ...     def apply(self, x):
        ...         return self.factor * x
        >>> print(Scale().apply(jnp.ones(2)))
        [3. 3.]
    """
    if callable(signature):
        raise SignatureError("js.method needs a signature first, as in @js.method('(x: f32)')")

    def mark(function: F) -> F:
        if not inspect.isfunction(function):
            raise SignatureError(f"js.method marks a plain def, not {type(function).__name__}")
        setattr(
            function, _MARK, _Declared(signature, types, HostOptions(out, copy, calls_jax), const)
        )
        return cast(F, function)

    return mark


@dataclass(frozen=True)
class Marked:
    """A method that `js.method` has marked."""

    signature: Signature
    function: Callable[..., object]
    options: HostOptions
    const: bool


def marked_methods(
    cls: type, value: Signature | None = None, types: TypeChoices | None = None
) -> list[Marked]:
    """Those of a class and of its bases. A value gives its constructor, and its `types=`."""
    values = [value] if value else []
    found = []
    for name in dir(cls):
        function = inspect.getattr_static(cls, name)
        if inspect.isfunction(function) and hasattr(function, _MARK):
            declared = getattr(function, _MARK)
            own = types if declared.types is None else declared.types
            signature = parse(declared.signature, own, name=name, owner=cls.__name__, values=values)
            if signature.name != name or signature.value != value:
                other = signature.name if signature.value == value else signature.title
                raise SignatureError(f"{cls.__name__}.{name}: its signature names it {other}")
            if value:  # A resource may have such a method, so long as nothing calls it.
                check_parameters(signature, function, declared.options)
            found.append(Marked(signature, function, declared.options, declared.const))
    if not found:
        raise SignatureError(f"{cls.__name__} has no method marked with @js.method(signature)")
    return found


class _PythonHandle(Handle, internal=True):
    __slots__ = ()
    _class: ClassVar[type]
    _needed: ClassVar[dict[str, str]]  # For each size that only the object can give, who needs it.

    @classmethod
    def _construct(
        cls, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[Instance, Mapping[str, int]]:
        value = cls._class(*args, **kwargs)
        found = {name: getattr(value, name, None) for name in cls._size_names}
        sizes = {
            name: int(size)
            for name, size in found.items()
            if isinstance(size, numbers.Integral) and not isinstance(size, bool)
        }
        close = getattr(value, "close", None)
        instance = Instance(id(value), value, close if callable(close) else None)
        for name, title in cls._needed.items():
            if name not in sizes:
                if instance.destroy is not None:
                    instance.destroy()
                raise SignatureError(
                    f"{title}: nothing gives the size '{name}'; set self.{name} to an int in"
                    " __init__"
                )
        return instance, sizes


def _constructor_of(cls: type) -> inspect.Signature | None:
    try:
        return inspect.signature(cls)
    except ValueError:  # A built-in base may have none.
        return None


def resource(cls: type[T]) -> type[T]:
    """Makes a Python class a resource: an object that keeps state between calls from JAX.

    Calling the result constructs the object and gives a handle, which is a pytree. Its methods
    marked with `js.method` run in program order, once each. The class's own `close()`, if it has
    one, runs when the object is freed.

    Example:
        >>> @js.resource
        ... class Total:
        ...     def __init__(self):
        ...         self.sum = 0.0
        ...     @js.method("(x: f32)")
        ...     def add(self, x):
        ...         self.sum += x
        >>> total = Total()
        >>> jax.jit(lambda x: total.add(x))(2.0)
        >>> print(total.unwrap().sum)
        2.0
    """
    if not isinstance(cls, type):
        raise SignatureError(f"js.resource decorates a class, not {type(cls).__name__}")
    kernels = [
        HostKernel(
            m.signature, m.function, m.options, access=Access.READ if m.const else Access.WRITE
        )
        for m in marked_methods(cls)
    ]
    for kernel in kernels:
        warn_if_python_swapped(kernel.signature, kernel.given)
    made = handle_class(
        _PythonHandle,
        cls.__name__,
        unique_key(cls.__qualname__),
        kernels,
        _class=cls,
        _needed={size: k.signature.title for k in kernels for size in k.signature.unbound_sizes},
        __doc__=cls.__doc__,
        __signature__=_constructor_of(cls),
        __module__=cls.__module__,
        __qualname__=cls.__qualname__,
    )
    # A handle is made with the arguments of the class, and has its methods.
    return cast(type[T], made)
