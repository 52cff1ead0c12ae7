"""Python functions as kernels."""

import functools
import gc
import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxsplice import _runtime
from jaxsplice._errors import SignatureError
from jaxsplice._jax import nested, traces
from jaxsplice._jax.features import HOST_GUARD
from jaxsplice._kernels import broadcast, cuda, dlpack, handlers
from jaxsplice._kernels.device_buffers import DeviceBuffer, lending
from jaxsplice._kernels.kernel import Access, Kernel, Target, unique_key
from jaxsplice._kernels.python_value import HostConstructor
from jaxsplice._kernels.regrouped import regrouped
from jaxsplice._kernels.views import Checker, Describer
from jaxsplice._signature import Signature, Statics, Variant


@dataclass(frozen=True)
class HostOptions:
    """How a Python function is called. `js.host` describes these."""

    out: bool = False
    copy: bool = False
    calls_jax: bool = False
    broadcast: bool = False
    dlpack: bool = False
    # Not the user's: views of arguments claim to be writable, for a wrapper that protects them.
    writable: bool = False

    @property
    def copies(self) -> bool:
        """JAX holds on to the NumPy arrays that it is given, for longer than a view lasts."""
        return bool(self.copy or self.calls_jax)

    @property
    def keywords(self) -> dict[str, str]:
        """The keywords that the function gets besides its statics, by the option that adds each."""
        return ({"out": "out"} if self.out else {}) | ({"dlpack": "stream"} if self.dlpack else {})


_PLAIN = HostOptions()


class HostKernel(Kernel):
    """A Python function that the runtime calls with NumPy views of XLA's buffers."""

    contiguous = False

    def __init__(
        self,
        signature: Signature,
        function: Callable[..., object],
        options: HostOptions = _PLAIN,
        *,
        access: Access = Access.NONE,
        checker: Checker | None = None,
        constructor: HostConstructor | None = None,  # For a method of a value.
    ) -> None:
        super().__init__(signature, access)
        prepare_for_host_calls()
        if options.out and not signature.results:
            raise SignatureError(f"{signature.title}: out=True needs a result ({signature})")
        for option, keyword in options.keywords.items():
            if any(static.name == keyword for static in signature.own_statics):
                raise SignatureError(
                    f"{signature.title}: with {option}=True, no static can be named '{keyword}'"
                )
        self.given, self.options = function, options
        self.function = _adapted(function, signature, options)  # What the runtime calls.
        self.checker = checker or Checker(signature, options.out)
        self.constructor = constructor
        self.key = function_key(signature.text, function)

    def target(self, variant: Variant, statics: Statics, platform: str) -> Target | None:
        function = self.on_gpu() if platform == "cuda" else self.function
        if function is None or platform not in ("cpu", "cuda"):
            return None
        signature = self.signature
        arrays = [*signature.arguments, *(r for r in signature.results if r.in_place is None)]
        value = None
        if self.constructor:
            value = self.constructor.value_type(signature.value_variant(variant), statics)
        return register(
            self.key,
            f"{[dtype.name for dtype in variant]} {statics.key}",
            function,
            self.layout(variant, value),
            dtypes=[signature.dtype(array, variant).value for array in arrays],
            fortran=[array.fortran for array in arrays],
            statics={each.name: statics[each.name] for each in signature.own_statics},
            checker=self.checker,
            options=self.options,
            returns_tuple=signature.returns_tuple,
            on_device=platform == "cuda",
        )

    def on_gpu(self) -> Callable[..., object] | None:
        """What the runtime calls with a GPU's buffers, if the function can take those."""
        signature, options = self.signature, self.options
        if not options.dlpack or options.copies:
            return None
        function: Callable[..., object] = _for_buffers(self.given, signature, options)
        if options.broadcast:
            function = broadcast.with_one_batch(function, signature, DeviceBuffer.broadcast_to)
        return lending(function, signature, options.out)


def check_parameters(
    signature: Signature, function: Callable[..., object], options: HostOptions
) -> None:
    """Refuses a function or a method that cannot take what its signature declares."""
    if not inspect.isfunction(function):
        return
    added = options.keywords.values()
    keywords = [*(static.name for static in signature.keywords), *added]
    instance = ["self"] if signature.owner else []
    own = inspect.signature(function, follow_wrapped=False)
    try:
        own.bind(*instance, *signature.parameters, **dict.fromkeys(keywords))
    except TypeError as error:
        advice = ""
        if signature.value and any(each.name in own.parameters for each in signature.value.statics):
            advice = "; only __init__ gets the value's statics"
        elif "self" in own.parameters and not instance:
            advice = "; for a method, use @js.method"
        extra = f" with {' and '.join(f'{each}=' for each in added)}" if added else ""
        raise SignatureError(
            f"{signature.title}: the function {own} cannot be called as {signature}{extra}:"
            f" {error}{advice}"
        ) from None


def _adapted(
    function: Callable[..., object], signature: Signature, options: HostOptions
) -> Callable[..., object]:
    if options.dlpack:
        in_place = {each.in_place for each in signature.results}
        function = dlpack.with_buffers(_for_buffers(function, signature, options), in_place)
    else:
        function = regrouped(function, signature, options.out)
    if options.broadcast:
        widen = broadcast.copied if options.copies else np.broadcast_to
        function = broadcast.with_one_batch(function, signature, widen)
    return function


def _for_buffers(
    function: Callable[..., object], signature: Signature, options: HostOptions
) -> Callable[..., None]:
    if any(each.is_key for each in signature.arguments):
        raise SignatureError(
            f"{signature.title}: with dlpack=True a key stays on its device, where NumPy cannot"
            " read it. Declare it as u32[2], and pass jax.random.key_data(key)"
        )
    in_place = {each.in_place for each in signature.results}
    return dlpack.filling(regrouped(function, signature, options.out), in_place)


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
    options: HostOptions,
    returns_tuple: bool = False,
    on_device: bool = False,
) -> Target:
    """Tells the runtime of a function. `choice` sets this use apart from others of `key`."""
    x64 = bool(jax.enable_x64.value)
    if options.calls_jax:
        choice += f" {x64}"
    if on_device:
        choice += " cuda"
    key = f"{key}/{hashlib.sha256(choice.encode()).hexdigest()[:32]}"
    registration = _runtime.add_host(
        key,
        layout=layout,
        function=function,
        dtypes=tuple(dtypes),
        fortran=fortran,
        keyword_names=(*statics, "out") if options.out else tuple(statics),
        keyword_values=tuple(statics.values()),
        checker=checker,
        settings=nested.settings(x64) if options.calls_jax else traces.host_guard(),
        pool=nested.device_pool() if options.calls_jax else None,
        out=bool(options.out),
        copy=options.copies,
        writable=options.writable,
        returns_tuple=returns_tuple,
        on_device=on_device,
    )
    target = Target(handlers.CPU, key, registration=registration)
    return cuda.in_gpu_program(target) if on_device else target


def prepare_for_host_calls() -> None:
    _set_up()
    HOST_GUARD.works_or_warns()


@functools.cache
def _set_up() -> None:
    traces.host_guard()
    if sys.version_info < (3, 12):
        # The runtime asks the main thread to release the functions of dropped programs. Python
        # 3.11 may not notice such a request from another thread for a long time.
        gc.callbacks.append(functools.partial(lambda run, *_: run(), _runtime.release_pending))


def name_of(function: Callable[..., object]) -> str:
    """A function's name in messages."""
    return _name(function, "__name__").strip("<>")


def function_key(description: str, function: Callable[..., object]) -> str:
    """A `unique_key` that does not depend on what the process has done with other functions."""
    return unique_key(f"{description} {_name(function, '__qualname__')}")


def _name(function: Callable[..., object], attribute: str) -> str:
    """It sees through functools.partial. An object with no name has that of its class."""
    try:
        return str(getattr(getattr(function, "func", function), attribute))
    except Exception:  # A `__getattr__` may raise anything.
        return str(getattr(type(function), attribute))
