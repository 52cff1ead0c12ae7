"""`js.check`: tests an op and its rules against each other."""

import types
from collections.abc import Callable

import jax

from jaxsplice._check import batched, derivatives, generated, memory, values
from jaxsplice._check.subject import Subject
from jaxsplice._errors import Error, SignatureError
from jaxsplice._jax import traces
from jaxsplice._jax.features import TOP_LEVEL
from jaxsplice._kernels.kernel import Access
from jaxsplice._ops.arguments import prepare
from jaxsplice._ops.op import Op


def check(op: Callable[..., object], /, *args: object, **statics: object) -> None:
    """Tests an op and its rules at these arguments, and raises AssertionError at what disagrees.

    It looks for results left unwritten and arguments modified. It compares eager with jitted calls,
    vmap with a loop, each derivative rule with finite differences, the JVP with the VJP, and all of
    them with the reference. It tries the rules under vmap, jacfwd and jacrev, even when given one
    item. Under `derive=` it also compares the generated kernels' values with the op's, and tests
    second derivatives. Choose arguments near which the function is smooth. 64-bit arguments make
    the test much sharper.

    Example:
        >>> sin = js.host("sin(x: T[...]) -> T[...]")(np.sin)
        >>> _ = sin.defjvp(lambda xs, dxs: (sin(*xs), -jnp.cos(*xs) * dxs[0]))
        >>> js.check(sin, jnp.arange(3.0))
        Traceback (most recent call last):
        AssertionError: sin: the JVP rule (defjvp) disagrees with finite differences ...
    """
    if isinstance(op, types.MethodType):
        args, op = (op.__self__, *args), op.__func__
    if not isinstance(op, Op):
        raise SignatureError(f"js.check takes an op and its arguments, not {type(op).__name__}")
    TOP_LEVEL.require()
    if not traces.at_top_level():
        raise Error("js.check needs concrete arguments; call it outside jit, grad and vmap")
    kernel = op._definition.kernel
    if kernel.access is Access.WRITE or not kernel.signature.results:
        raise Error(f"{op.__qualname__} has side effects, which js.check would repeat many times")
    bound, receiver, args, handle = op._bind(args, statics)
    call, levels, operands = prepare(op._definition, bound, receiver, args + handle)
    subject = Subject(call, levels, jax.device_get(operands))
    devices, default = jax.local_devices(backend=subject.platform), jax.config.jax_default_device
    with jax.default_device(default if default in devices else devices[0]):
        # A kernel that misuses memory makes every other comparison meaningless.
        problems = list(memory.problems(subject)) or list(generated.memory_problems(subject))
        problems = problems or [*values.problems(subject), *derivatives.problems(subject)]
        # A rule that is wrong for one item would only be reported again.
        problems = problems or [
            *batched.problems(subject),
            *generated.second_order_problems(subject),
        ]
    if problems:
        raise AssertionError("\n".join(f"{call.title}: {p}" for p in dict.fromkeys(problems)))
