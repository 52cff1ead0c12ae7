"""The public face of a kernel: call it, and attach rules to it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, SupportsIndex, TypeVar, overload

import jax
import numpy as np
from jax import Array

from jaxsplice._core.definition import Definition, JvpRule, Rule, TransposeRule, VjpRule
from jaxsplice._core.spec import Receiver
from jaxsplice._errors import Error, SignatureError
from jaxsplice._jax.features import OPS
from jaxsplice._jax.traces import at_top_level
from jaxsplice._kernels.kernel import Kernel
from jaxsplice._ops.arguments import call_op
from jaxsplice._ops.attached import Attached
from jaxsplice._ops.differences import Differences
from jaxsplice._ops.eager import compile_calls
from jaxsplice._ops.integers import common_integers, is_narrow, overlap, weak_integer_outside
from jaxsplice._ops.introspection import OfInstances
from jaxsplice._order.borrowed import snapshot
from jaxsplice._records import record_class
from jaxsplice._signature import Kind, Statics, bind_arguments, bind_statics
from jaxsplice._signature.binding import flatten
from jaxsplice._signature.types import BY_NUMPY, NEEDS_X64
from jaxsplice._twins import Twin

F = TypeVar("F", bound=Rule)
Names = str | Sequence[str] | None
Remake = tuple[Callable[..., "Op"], tuple[object, ...]]
"""A function that makes an op with no rules, and its arguments. Pickle can write them all."""
Bound = tuple[Statics, Receiver | None, tuple[object, ...], tuple[object, ...]]
"""A call's static values, a method's receiver, the arguments, and any handle's array."""

_NARROW = frozenset(numpy for numpy, dtype in BY_NUMPY.items() if dtype not in NEEDS_X64)


class Op:
    """A foreign function that works under jit, vmap, derivatives and sharding.

    Ops come from `js.native`, `js.host`, `js.extern`, `js.load` and the methods of resources and
    values. Derivative rules and references are written for one item. Static values reach every
    rule as keywords.

    Example:
        >>> cube = js.host("cube(x: T[...]) -> T[...]")(lambda x: x**3)
        >>> @cube.defjvp
        ... def _(primals, tangents):
        ...     (x,), (dx,) = primals, tangents
        ...     return cube(x), 3 * x**2 * dx
        >>> print(jax.grad(cube)(2.0))
        12.0
    """

    __module__ = "jaxsplice"
    # `jax.grad` and other wrappers copy `__dict__`, and these parts cannot be pickled on their own.
    __slots__ = (
        *("_arity", "_defaults", "_definition", "_eager", "_narrow", "_remake", "_signature"),
        *("_small_ints", "_twin", "__dict__", "__weakref__"),
    )
    _twin: Twin  # Of a host op's function.
    __signature__ = OfInstances()

    def __init__(self, kernel: Kernel, remake: Callable[[int], Remake] | None = None) -> None:
        """`remake` takes a protocol of pickle's. An op without it cannot be pickled."""
        if not isinstance(kernel, Kernel):
            raise Error("make an op with js.native, js.host, js.extern or js.load")
        OPS.require()
        signature = kernel.signature
        self._signature, self._remake = signature, remake
        self._definition = Definition(kernel)
        self._eager = compile_calls(self._definition)
        self._arity = len(signature.parameters)
        required = any(static.default is None for static in signature.own_statics)
        self._defaults = None if required else bind_statics(signature.title, signature.keywords, {})
        if named := signature.named_results:  # A stored program may need the class before a call.
            record_class(named.record, named.fields)
        allowed = [common_integers(signature, index) for index in range(len(signature.arguments))]
        # The Python ints that fit every argument, and jit's own 32 bits.
        self._small_ints = overlap(range(-(2**31), 2**31), *allowed)
        self._narrow = [(index, each) for index, each in enumerate(allowed) if is_narrow(each)]
        self.__name__ = signature.name
        self.__qualname__ = signature.title
        self.__doc__ = signature.text

    def __repr__(self) -> str:
        return f"<jaxsplice.Op {self._signature}>"

    def __call__(self, /, *args: object, **keywords: object) -> Any:
        statics, receiver, values, handle = self._bind(args, keywords)
        if at_top_level():
            if handle and isinstance(handle[0], np.ndarray):
                # JAX lets go of a GPU's argument late, and that must not keep the object. `args`
                # keeps it until the call is queued, and a sweep waits for the queue.
                handle = (handle[0].copy(),)
            for value in values:
                if not isinstance(value, Array):
                    break
            else:
                if not (self._narrow and self._has_weak_overflow(values)):
                    return self._eager(statics, receiver, *values, *handle)
            plain = all(isinstance(value, Array) or self._survives_jit(value) for value in values)
            if plain and not self._has_weak_overflow(values):
                own = [snapshot(each) if type(each) is np.ndarray else each for each in values]
                return self._eager(statics, receiver, *own, *handle)
        return call_op(self._definition, statics, receiver, values + handle)

    def _has_weak_overflow(self, args: Sequence[object]) -> bool:
        """Inside jit, the checks would no longer see the values of a weak array."""
        for index, allowed in self._narrow:
            weak = getattr(args[index], "weak_type", False)
            if weak and weak_integer_outside(args[index], allowed) is not None:
                return True
        return False

    def _bind(self, args: tuple[object, ...], keywords: Mapping[str, object]) -> Bound:
        """Matches what the user passed with the signature."""
        statics = self._defaults
        if keywords or statics is None or len(args) != self._arity:
            args, statics = bind_arguments(self._signature, args, keywords)
        elif self._signature.regroups:
            args = tuple(flatten(self.__qualname__, self._signature.parameters, args)[0])
        return statics, None, args, ()

    def _survives_jit(self, value: object) -> bool:
        """Whether the checks still see `value` as it was, after jit has made it an array."""
        if type(value) is np.ndarray or isinstance(value, np.generic):
            return value.dtype in (BY_NUMPY if jax.config.jax_enable_x64 else _NARROW)
        is_small = type(value) is int and value in self._small_ints
        return type(value) is float or is_small or value is None

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self  # As for a function.

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        if self._remake is None:
            raise Error(
                f"{self.__qualname__} cannot be pickled apart from its class. Pickle the library of"
                " a C++ class, and define a Python class in a module that the other process imports"
            )
        # The rules come once the op is made, because they often call it.
        return *self._remake(int(protocol)), (Attached.to(self._definition), self.__doc__)

    def __setstate__(self, state: tuple[Attached, str | None]) -> None:
        rules, self.__doc__ = state
        rules.give(self._definition)

    @overload
    def defjvp(self, rule: F, *, batched: bool = False, symbolic_zeros: bool = False) -> F: ...
    @overload
    def defjvp(
        self, rule: None = None, *, batched: bool = False, symbolic_zeros: bool = False
    ) -> Callable[[F], F]: ...
    def defjvp(
        self, rule: Rule | None = None, *, batched: bool = False, symbolic_zeros: bool = False
    ) -> Rule:
        """Attaches `rule(primals, tangents) -> (out, tangent_out)`, as `jax.custom_jvp` does.

        If JAX can transpose the rule, reverse mode follows. With `batched=True`, tangents have one
        more leading axis, which holds all of `jacfwd`'s directions.

        Example:
            >>> exp = js.host("exp(x: T[...]) -> T[...]")(np.exp)
            >>> _ = exp.defjvp(lambda xs, dxs: (exp(*xs), exp(*xs) * dxs[0]))
            >>> print(jax.jvp(exp, (0.0,), (2.0,))[1])
            2.0
        """
        if rule is None:
            return functools.partial(self.defjvp, batched=batched, symbolic_zeros=symbolic_zeros)
        self._definition.jvp.set(JvpRule(self._checked(rule), batched, symbolic_zeros))
        return rule

    def defvjp(self, fwd: Rule, bwd: Rule, *, symbolic_zeros: bool = False) -> None:
        """Attaches `fwd(*args) -> (out, residuals)` and `bwd(residuals, cotangent) -> tuple`.

        They are as for `jax.custom_vjp`, but forward mode still works if there is a JVP rule.

        Example:
            >>> sin = js.host("sin(x: T[...]) -> T[...]")(np.sin)
            >>> sin.defvjp(lambda x: (sin(x), x), lambda x, g: (jnp.cos(x) * g,))
            >>> print(jax.grad(sin)(0.0))
            1.0
        """
        self._definition.vjp.set(VjpRule(self._checked(fwd), self._checked(bwd), symbolic_zeros))

    @overload
    def deftranspose(self, rule: F, wrt: Names = None) -> F: ...
    @overload
    def deftranspose(self, rule: None = None, wrt: Names = None) -> Callable[[F], F]: ...
    def deftranspose(self, rule: Rule | None = None, wrt: Names = None) -> Rule:
        """Declares the op linear in `wrt`, with `rule(cotangent, *arguments)` as its transpose.

        The linear arguments arrive as `jax.ShapeDtypeStruct`. A tuple of names is jointly linear,
        and the rule returns a tuple; separate calls mean multilinear. `wrt` may be left out if only
        one argument can be a float. This gives both modes, to any order. A record's field is named
        as in `"p.w"`.

        Example:
            >>> total = js.host("total(x: T[n]) -> T")(np.sum)
            >>> _ = total.deftranspose(lambda g, x: jnp.full(x.shape, g), wrt="x")
            >>> print(jax.grad(total)(jnp.zeros(2)))
            [1. 1.]
        """
        group = self._linear_arguments(wrt)
        if rule is None:
            return functools.partial(self.deftranspose, wrt=wrt)
        new = TransposeRule(self._checked(rule), returns_tuple=not isinstance(wrt, str | None))
        known = self._definition.transposes
        kept = {old: each for old, each in known.peek.items() if set(old) != set(group)}
        if any(set(old) & set(group) for old in kept):
            raise SignatureError(
                f"{self.__qualname__}: wrt={wrt!r} overlaps an earlier deftranspose; an argument"
                " can be in only one"
            )
        known.set({**kept, group: new})
        return rule

    def def_finite_differences(self, step: float | None = None) -> None:
        """Gives the op first derivatives in both modes, by central differences in one batch.

        For a smooth function they are right to about 1e-9 in float64 and 1e-3 in float32, as a
        share of its scale. Forward mode costs two calls, and reverse mode two for each input.

        Args:
            step: How far to move each input. The default is `eps ** (1 / 3) * max(abs(x), 1)`.

        Example:
            >>> sinc = js.host("sinc(x: T[...]) -> T[...]")(np.sinc)
            >>> sinc.def_finite_differences()
            >>> print(f"{jax.grad(sinc)(0.5):.2f}")
            -1.27
        """
        self._definition.automatic.set(Differences(self._definition, step))

    def def_vmap(self, rule: F) -> F:
        """Attaches `rule(axis_size, in_batched, *args) -> (out, out_batched)`.

        It serves vmap and implicit batch axes. Inside it, the op batches in its default way.

        Example:
            >>> norm = js.host("norm(x: T[n]) -> T")(np.linalg.norm)
            >>> _ = norm.def_vmap(lambda size, batched, x: (jnp.linalg.norm(x, axis=1), True))
            >>> print(norm(jnp.array([[3.0, 4.0], [0.0, 1.0]])))
            [5. 1.]
        """
        self._definition.vmap.set(self._checked(rule))
        return rule

    def defreference(self, fn: F) -> F:
        """Attaches a reference: the same function of one item, in pure JAX.

        It runs on platforms that have no kernel, and supplies the derivatives that have no rule.

        Example:
            >>> tanh = js.host("tanh(x: T[...]) -> T[...]")(np.tanh)
            >>> _ = tanh.defreference(jnp.tanh)
            >>> print(jax.grad(tanh)(0.0))
            1.0
        """
        self._definition.reference.set(self._checked(fn))
        return fn

    def _checked(self, rule: F) -> F:
        if not callable(rule):
            raise SignatureError(
                f"{self.__qualname__}: a rule is a function, not {type(rule).__name__}"
            )
        return rule

    def _linear_arguments(self, wrt: Names) -> tuple[int, ...]:
        signature = self._signature
        inexact = {
            argument.name: index
            for index, argument in enumerate(signature.arguments)
            if any(signature.dtype(argument, v).kind >= Kind.FLOAT for v in signature.variants())
        }
        names: Sequence[object] = (
            list(inexact) if wrt is None else list(wrt) if isinstance(wrt, tuple | list) else [wrt]
        )
        unclear = wrt is None and len(names) > 1
        if unclear or not names or len(set(names) & set(inexact)) != len(names):
            raise SignatureError(
                f"{signature.title}: wrt= must name the arguments in which the op is linear, from"
                f" {tuple(inexact)}; got {wrt!r}"
            )
        return tuple(inexact[str(name)] for name in names)
