"""js.relink binds an exported program to another library, or says why it cannot."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsplice as js
from jaxsplice._build.cuda import toolchain as cuda_toolchain

# It fits any signature named f, so a test needs only the signatures that differ.
ANY = "template <class... Ts> void f(Ts&&...) {}"
SCALE = "JS_KERNEL void scale(float x, float& y) {{ y = {} * x; }}"


def export(function, *arguments, **options):
    return jax.export.export(jax.jit(function), disabled_checks=js.export_checks(), **options)(
        *arguments
    )


def stored(exported, vjp_order=0):
    return jax.export.deserialize(exported.serialize(vjp_order))


def symbolic(*shapes, constraints=()):
    scope = jax.export.SymbolicScope(constraints)
    return [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), np.float32)
        for shape in shapes
    ]


def scaling(by):
    lib = js.native(SCALE.format(by), "scale(x: f32) -> f32")
    lib.scale.deftranspose(lambda g, x: lib.scale(g), wrt="x")
    return lib


def sharded(array):
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P("x")))


@pytest.mark.parametrize("store", [lambda each: each, lambda each: stored(each, 2)])
def test_the_program_and_its_derivatives_run_the_new_code_and_the_original_does_not(store):
    old = scaling(2)
    program = store(export(lambda x: old.scale(x) ** 2, 1.0))
    new = js.relink(program, scaling(3))
    for each, square in [(new, 9), (program, 4), (js.relink(new, scaling(5)), 25)]:
        assert jax.value_and_grad(each.call)(1.0) == (square, 2 * square)
        assert jax.grad(jax.grad(each.call))(1.0) == 2 * square


def test_calls_in_loops_and_on_shards():
    old, x = scaling(2), sharded(jnp.arange(12.0))

    def function(x):
        inner = jax.shard_map(old.scale, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        return jax.lax.fori_loop(0, 2, lambda _, x: old.scale(x), inner(x))

    mesh = x.sharding.mesh
    np.testing.assert_array_equal(
        js.relink(stored(export(function, x)), scaling(3)).call(x), 27 * x
    )


def test_each_library_is_relinked_by_itself():
    def shifting(by):
        return js.native(
            f"void shift(float x, float& y) {{ y = x + {by}; }}", "shift(x: f32) -> f32"
        )

    scale, shift = scaling(2).scale, shifting(1).shift
    half = js.relink(export(lambda x: shift(scale(x)), 1.0), scaling(3))
    assert (half.call(1.0), js.relink(half, shifting(10)).call(1.0)) == (4, 13)


def test_names_that_are_missing_or_unclear():
    two, three = scaling(2), scaling(3)
    with pytest.raises(js.SignatureError, match=r"calls scale, which the library .* It has f"):
        js.relink(export(two.scale, 1.0), js.native(ANY, "f(x: f32) -> f32"))
    both = js.native(SCALE.format(2) + ANY, "scale(x: f32) -> f32", "f(x: f32) -> f32")
    with pytest.raises(js.SignatureError, match="calls f, which the library"):
        js.relink(export(lambda x: both.f(both.scale(x)), 1.0), three)
    with pytest.raises(js.SignatureError, match="named scale from 2 libraries"):
        js.relink(export(lambda x: two.scale(three.scale(x)), 1.0), three)
    with pytest.raises(TypeError, match="whole library"):
        js.relink(export(two.scale, 1.0), three.scale)


OLD = "f(a: f32[m, n], x: f32[n], *, k: int = 2) -> f32[m]"
CHANGED = {
    "f(a: f32[m, n], *, k: int) -> f32[m]": r"arguments and results are \(2, 1\), not \(1, 1\)",
    "f(a: f32[m, n], x: i32[n], *, k: int) -> f32[m]": "no code for these types: .*'x' is f32",
    "f(a: f32[m, n], x: f32, *, k: int) -> f32[m]": "'x' has rank 2, not 1",
    "f(a: f32[m, n], x: f32[m], *, k: int) -> f32[m]": "axis 1 of 'x' has size",
    "f(a: f32[m, n], x: f32[n], *, k: int) -> f32[m + k]": "axis 1 of result 0 has size",
    "f(a: f32[m, n].F, x: f32[n], *, k: int) -> f32[m]": "layout of 'a' is not column-major",
    "f(a: f32[m, n], x: f32[n]) -> f32[m]": "static keywords is 1, not 0",
    "f(a: f32[m, n], x: f32[n], *, k: str) -> f32[m]": "'k' is no str",
    "f(a: f32[m, n], x: f32[n], *, k: bool) -> f32[m]": "'k' is no bool",
    "f(a: f32[m, n], x: f32[n], *, k: int) -> x": "in place",
    "f(a: f32[..., m, n], x: f32[..., n], *, k: int) -> f32[..., m]": "whole batch",
    "f(a: f32[n], x: f32, *, k: int) -> f32": "has (size|rank)",
}
ARGUMENTS = {
    "fixed": lambda: (jnp.ones((2, 3)), jnp.ones((4, 3))),
    "symbolic": lambda: symbolic("m, n", "b, n"),
    "sharded": lambda: (jnp.ones((2, 3)), sharded(jnp.ones((4, 3)))),
}


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_a_call_that_does_not_fit_is_refused(arguments):
    program = stored(export(js.native(ANY, OLD).f, *ARGUMENTS[arguments]()))
    js.relink(program, js.native(ANY, "f(b: T[p, q], y: T[q], *, j: int) -> T[p]"))
    for signature, problem in CHANGED.items():
        with pytest.raises(js.SignatureError, match=f"call of f does not fit.*{problem}"):
            js.relink(program, js.native(ANY, signature))


@pytest.mark.parametrize("arguments", ARGUMENTS)
@pytest.mark.parametrize(
    "signature",
    [
        "f(a: f32[m, n].F, x: f32[..., n]) -> (f32[..., m, n].F, x)",
        "f(a: f32[n], x: f32[n], *, s: str = 'é;i3;', k: int = 3, b: bool = True) -> (bool, a)",
        "f(a: T[m, n], x: T[n], *, k: int = 3, r: float = -1) -> (u8[k], T.complex[n // 2 + 1])",
    ],
)
def test_every_form_fits_its_own_signature(signature, arguments):
    old, new = (js.native(ANY + comment, signature) for comment in ("", "// Edited."))

    def program(lib):
        def function(a, x):
            return lib.f(a[:1], x), jax.vmap(lib.f, (0, None))(jnp.stack([a[:1], a[:1]]), x)

        return stored(export(function, *ARGUMENTS[arguments]()))

    def keys(program):
        return re.findall(r"[\w-]+/f/parallel", program.mlir_module())

    assert keys(js.relink(program(old), new)) == keys(program(new)) != keys(program(old))


def test_a_stored_vjp_is_checked_at_once():
    lib = js.native(SCALE.format(2) + ANY, "scale(x: f32) -> f32", "f(x: f32) -> f32")
    lib.scale.defvjp(lambda x: (lib.scale(x), ()), lambda saved, g: (lib.f(g),))
    program = stored(export(lib.scale, 1.0), vjp_order=1)
    with pytest.raises(js.SignatureError, match="call of f does not fit"):
        js.relink(
            program, js.native(SCALE.format(2) + ANY, "scale(x: f32) -> f32", "f(x: i32) -> f32")
        )


@pytest.mark.parametrize("constraints", [(), ("n >= 100",)])
def test_symbolic_sizes_are_checked_again_for_each_call(constraints):
    def library(size):
        source = "void f(js::In<float, 1>, js::Out<float, 1> y) { y(0) = y.size(); }"
        return js.native(source, f"f(x: f32[n]) -> f32[{size}]")

    program = export(library("n").f, *symbolic("n", constraints=constraints))
    bound = js.relink(program, library("min(n, 200) + (n - 1000) // 1000 + 1"))
    assert bound.call(jnp.ones(150))[0] == 150
    with pytest.raises(ValueError) as raised:
        bound.call(jnp.ones(300))
    assert "axis 0 of result 0 cannot have size 300" in str(raised.value.__cause__)


def test_gpu_calls_get_the_code_that_the_library_has_for_them(monkeypatch):
    def unmarked(by):
        return js.native(SCALE.format(by).removeprefix("JS_KERNEL"), "scale(x: f32) -> f32")

    def text(program):
        return re.findall(r"@(jaxsplice\w*).*key = (\S+)", program.mlir_module())

    def program(lib, platforms=("cpu", "cuda")):
        return export(lib.scale, 1.0, platforms=platforms)

    old = program(unmarked(2))
    assert text(js.relink(old, unmarked(3))) == text(program(unmarked(3)))
    with monkeypatch.context() as patch:
        patch.setattr(cuda_toolchain, "nvcc_path", lambda: None)
        assert js.relink(old, scaling(7)).call(1.0) == 7
        with pytest.raises(js.BuildError, match="needs nvcc"):
            js.relink(program(unmarked(2), ["cuda"]), scaling(7))
