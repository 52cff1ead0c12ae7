"""`js.relink`: chooses the calls that are a library's, and makes them name its code."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jax.export import Exported
from jax.extend import mlir
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxsplice._build.cuda.toolchain import NvccMissing
from jaxsplice._errors import SignatureError
from jaxsplice._jax import export
from jaxsplice._kernels import cuda, handlers
from jaxsplice._kernels.kernel import Target
from jaxsplice._kernels.native import NativeKernel
from jaxsplice._lowering.exported import expect_exported
from jaxsplice._lowering.finish import finish
from jaxsplice._native import Library
from jaxsplice._relink import symbolic
from jaxsplice._relink.calls import StoredCall, calls_in, retarget
from jaxsplice._relink.fit import fit, refusal
from jaxsplice._signature import Variant

Kernels = Mapping[str, NativeKernel]
"""A library's functions, by name."""


def relink(exported: Exported, library: Library) -> Exported:
    """A copy of an exported program that calls `library`, in place of the one it was exported with.

    Use it when a program's op "is not loaded" although you have its library: the source has been
    edited since, or jaxsplice 0.1.0 exported the program. The original is not changed.

    Calls are matched by name, in the program and in its VJP, and each is checked against the
    library's signature. Calls into other libraries stay as they are, so relink once for each.

    Args:
        exported: From `jax.export.export` or `jax.export.deserialize`.
        library: From `js.native` or `js.load`.

    Raises:
        SignatureError: The library lacks an op, or a call does not fit its signature.

    Example:
        >>> old = js.native("void step(float x, float& y) { y = x + 1; }", "step(x: f32) -> f32")
        >>> export = jax.export.export(jax.jit(old.step), disabled_checks=js.export_checks())
        >>> program = export(jnp.zeros(2))
        >>> new = js.native("void step(float x, float& y) { y = x + 2; }", "step(x: f32) -> f32")
        >>> print(js.relink(program, new).call(jnp.zeros(2)))
        [2. 2.]
    """
    if not (isinstance(exported, Exported) and isinstance(library, Library)):
        raise TypeError(
            "js.relink(exported, library) takes a jax.export.Exported, and the whole library that"
            f" js.native or js.load returned, not a {type(exported).__name__} and a"
            f" {type(library).__name__}"
        )
    export.RELINKING.require()
    expect_exported()
    kernels = {title: k for title, k in Library._kernels_of(library).items() if k.exportable}
    return _relink(exported, kernels, must_match=True)


def _relink(exported: Exported, kernels: Kernels, must_match: bool) -> Exported:
    programs = [exported]  # Each is the VJP of the one before.
    while export.has_stored_vjp(programs[-1]):
        programs.append(programs[-1].vjp())

    with export.make_ir_context() as context:
        modules = [
            mlir.deserialize_portable_artifact(each.mlir_module_serialized, context)
            for each in programs
        ]
        calls = [list(calls_in(module.operation)) for module in modules]
        chosen = _libraries_to_replace([c for each in calls for c in each], kernels, must_match)
        rewritten = []
        for program, module, found in zip(programs, modules, calls, strict=True):
            own = [call for call in found if call.library_key in chosen]
            symbolic.refuse_in_shard_map(module, own)
            _bind(program, own, kernels)
            with ir.Location.unknown():
                finish(module, patient="cpu" in program.platforms)
            rewritten.append(mlir.serialize_portable_artifact(module, _version_of(program), True))

    # A program that was never serialized traces its VJP on demand, to any order.
    last = programs[-1]
    on_demand = functools.cache(lambda: _relink(last.vjp(), kernels, must_match=False))
    result = export.with_program(last, rewritten.pop(), on_demand if last.has_vjp() else None)
    for program in reversed(programs[:-1]):
        result = export.with_program(program, rewritten.pop(), result)
    return result


def _libraries_to_replace(
    calls: Sequence[StoredCall], kernels: Kernels, must_match: bool
) -> set[str]:
    """The keys, in the program, of the code that the library stands in for.

    One library may have three: for the CPU, for its launchers, and for its JS_KERNEL functions.
    """
    keys_of = defaultdict[tuple[str, bool], set[str]](set)
    for call in calls:
        if call.title in kernels:
            keys_of[call.name, call.names_device_code].add(call.library_key)
    for (name, _), keys in keys_of.items():
        if len(keys) > 1 and ":" not in name:  # Each derivative's GPU code has a key of its own.
            raise SignatureError(
                f"js.relink: the program calls ops named {name} from {len(keys)} libraries, so it"
                " is not clear which to replace. Export it again, with a name for each"
            )
    chosen = {key for keys in keys_of.values() for key in keys}
    needed = [call for call in calls if call.library_key in chosen or (must_match and not chosen)]
    if missing := sorted({call.title for call in needed} - set(kernels)):
        raise SignatureError(
            f"js.relink: the program calls {', '.join(missing)}, which the library does not"
            f" declare. It has {', '.join(kernels) or 'no functions'}"
        )
    return chosen


def _bind(program: Exported, calls: Sequence[StoredCall], kernels: Kernels) -> None:
    """Checks the program's calls, and makes them name the kernels."""
    fits = [fit(call, _kernel_of(call, kernels).signature) for call in calls]
    if any(each.pending for each in fits):
        keys = {call.library_key for call in calls}
        for sample in symbolic.samples(program):
            module = ir.Module.parse(sample)
            for call in calls_in(module.operation):
                if call.library_key in keys:
                    fit(call, _kernel_of(call, kernels).signature)
    for call, found in zip(calls, fits, strict=True):
        kernel = _kernel_of(call, kernels)
        symbolic.assert_pending(call, kernel.signature, found)
        target, runs_on = _target(program, call, kernel, found.variant)
        retarget(call, target, kernel.can_fail(found.variant, runs_on), program.nr_devices)


def _kernel_of(call: StoredCall, kernels: Kernels) -> NativeKernel:
    """The function that a call names, or else the derivative of it."""
    kernel = kernels[call.title]
    if call.name == call.title:
        return kernel
    find = kernel.find_derivative
    if derivative := find(call.name, call.type_names) if find else None:
        return derivative
    derive = '"enzyme"' if ":enzyme:" in call.name else "True"
    problem = f"it is of a derivative that the library does not generate. It needs derive={derive}"
    raise SignatureError(refusal(kernel.signature, problem))


def _target(
    program: Exported, call: StoredCall, kernel: NativeKernel, variant: Variant
) -> tuple[Target, str]:
    """The code that the call would name if the program were exported now, and where it runs."""
    cpu, gpu = kernel.entries.get("cpu"), kernel.entries.get("cuda")
    on_cpu = cpu.target(variant) if cpu else None
    if call.handler == handlers.CPU:
        if on_cpu is None:
            raise SignatureError(refusal(kernel.signature, "it has no code for the CPU"))
        return on_cpu, "cpu"
    try:
        on_gpu = gpu.target(variant) if gpu else None
    except NvccMissing:
        if "cpu" not in program.platforms:
            raise
        # The CPU's part can still run. No code has this key, so the GPU's part is "not loaded".
        return Target(handlers.CUDA, f"unbuilt/{call.name}/cuda"), "cpu"
    if on_gpu is not None:
        return on_gpu, "cuda"
    assert on_cpu is not None
    return cuda.in_gpu_program(on_cpu), "cpu"


def _version_of(program: Exported) -> str:
    """The version of StableHLO that it was written for, so that the same JAX versions read it."""
    stated = re.search(rb"StableHLO_v(\d+\.\d+\.\d+)", program.mlir_module_serialized[:64])
    return stated[1].decode() if stated else stablehlo.get_current_version()
