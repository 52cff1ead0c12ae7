"""Pure ops inside shard_map and pmap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sharding.meshes import KINDS, assert_close, make_mesh, put, random, run, shard_shape
from sharding.subjects import NAMES, subject, twin

import jaxsplice as js

P = jax.P
checking = pytest.mark.parametrize("check_vma", [True, False])


def _three_steps(op):
    def function(a, x):
        return jax.lax.scan(lambda x, _: (op(a, x), None), x, length=3)[0]

    return function


def _value_and_grad(function):
    return jax.jit(jax.value_and_grad(lambda a, x: (function(a, x) ** 2).sum(), (0, 1)))


@checking
@pytest.mark.parametrize("name", NAMES)
def test_gradient_of_a_scan_with_a_replicated_argument(name, check_vma):
    a, x = random(2, 2), random(8, 2)
    sharded = jax.shard_map(
        _three_steps(subject(name)),
        mesh=make_mesh(x=4),
        in_specs=(P(), P("x")),
        out_specs=P("x"),
        check_vma=check_vma,
    )
    assert_close(_value_and_grad(sharded)(a, x), _value_and_grad(_three_steps(twin))(a, x))


@pytest.mark.parametrize("name", NAMES)
def test_derivatives_taken_inside(name):
    a, x = random(2, 2), random(8, 2)

    def derivatives(op):
        def function(a, x):
            gradient = jax.vjp(lambda a: op(a, x), a)[1](x)[0]
            return gradient, jax.jvp(lambda a: op(a, x), (a,), (a,))[1]

        return function

    sharded = jax.shard_map(
        derivatives(subject(name)),
        mesh=make_mesh(x=4),
        in_specs=(P(), P("x")),
        out_specs=(P(), P("x")),
    )
    assert_close(jax.jit(sharded)(a, x), jax.jit(derivatives(twin))(a, x))


def test_a_rule_may_give_constants():
    op = js.host("(a: f32, x: f32) -> f32")(lambda a, x: a + x)
    op.defvjp(lambda a, x: (op(a, x), None), lambda _, g: (jnp.ones(()), jnp.ones(())))
    sharded = jax.shard_map(op, mesh=make_mesh(x=4), in_specs=(P(), P("x")), out_specs=P("x"))
    found = jax.grad(lambda a, x: sharded(a, x).sum(), (0, 1))(1.0, random(8))
    assert_close(found, (8.0, jnp.ones(8)))


@checking
def test_arguments_that_vary_over_different_axes(check_vma):
    a, x = random(4, 1, 3, 2), random(6, 2)
    sharded = jax.shard_map(
        subject("column-major, fused"),
        mesh=make_mesh(x=2, y=2),
        in_specs=(P("x"), P("y")),
        out_specs=P("x", "y"),
        check_vma=check_vma,
    )
    assert_close(_value_and_grad(sharded)(a, x), _value_and_grad(twin)(a, x))


@pytest.mark.parametrize("kind", KINDS)
def test_the_other_axes_of_a_partial_shard_map_stay_sharded(kind):
    mesh, op, shapes = make_mesh(kind, x=2, y=2), subject("native, jvp"), []
    a, x = random(3, 2), random(2, 4, 2)

    @js.host("(x: f32[..., n]) -> f32[..., n]")
    def record(x):
        shapes.append(x.shape)
        return x

    def sharded(function):
        return jax.shard_map(function, in_specs=(P(), P("x")), out_specs=P("x"), axis_names={"x"})

    with jax.set_mesh(mesh):
        arrays = put(mesh, a), put(mesh, x, "x", "y")
        found, _ = run(sharded(lambda a, x: record(op(a, x))), *arrays)
        gradient = _value_and_grad(sharded(op))(*arrays)
    assert_close([found, gradient], [twin(a, x), _value_and_grad(twin)(a, x)])
    shard = (2 // mesh.shape["x"], 4 // mesh.shape["y"], 3)
    assert shard_shape(found) == shard
    assert shapes == [shard] * mesh.size


@pytest.mark.several_devices
def test_uneven_shards_inside_a_partial_shard_map():
    mesh, a, x = make_mesh(x=2, y=2), random(3, 2), random(8, 2)

    def first_three(x):
        return subject("native, jvp")(a, jax.lax.with_sharding_constraint(x[:3], P("y")))

    with jax.set_mesh(mesh):
        function = jax.shard_map(first_three, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
        found = jax.jit(function)(put(mesh, x, "x"))
    assert_close(found, twin(a, x[[0, 1, 2, 4, 5, 6]]))


@pytest.mark.parametrize("name", ["column-major, fused", "transposes"])
def test_pmap(name):
    a, x = random(3, 2), random(jax.device_count(), 2, 2)

    def function(op):
        return jax.value_and_grad(lambda a, x: op(a, x).sum(), (0, 1))

    found = jax.pmap(function(subject(name)), in_axes=(None, 0))(a, x)
    assert_close(found, jax.vmap(function(twin), (None, 0))(a, x))


def _pair(a, x):
    return jnp.sin(a * x), a * x


def _pair_with(rule):
    """Each rule hands its zeros to a JAX function that insists on their types."""
    op = js.host("(a: f32, x: f32) -> (f32, f32)")(lambda a, x: (np.sin(a * x), a * x))
    if rule == "vjp":
        op.defvjp(lambda *xs: (op(*xs), xs), lambda xs, g: jax.vjp(_pair, *xs)[1](g))
    elif rule == "jvp":
        op.defjvp(lambda xs, dxs: jax.jvp(_pair, xs, dxs))
    elif rule == "reference":
        op.defvjp(lambda *xs: (op(*xs), xs), lambda xs, g: jax.vjp(_pair, *xs)[1](g))
        op.defreference(_pair)
    else:
        linear = js.host("(a: f32, x: f32) -> (f32, f32)")(lambda a, x: (a * x, a * x))
        linear.deftranspose(
            lambda g, a, x: jax.linear_transpose(lambda x: (a * x, a * x), x)(g)[0], wrt="x"
        )
        return lambda a, x: (jnp.sin(linear(a, x)[0]),)
    return op


@pytest.mark.parametrize("how", ["shard_map", "explicit"])
@pytest.mark.parametrize("rule", ["vjp", "jvp", "reference", "transpose"])
def test_zeros_have_the_types_of_what_they_stand_for(rule, how):
    mesh = make_mesh("explicit" if how == "explicit" else "auto", x=4)
    a, x = put(mesh, random(8, seed=1), "x"), put(mesh, random(8), "x")

    def derivatives(op):
        def first(a, x):
            return op(a, x)[0]

        if how == "shard_map":
            first = jax.shard_map(first, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        gradient = jax.grad(lambda x, a: first(a, x).sum())
        with jax.set_mesh(mesh):
            return jax.jit(lambda a, x: jax.jvp(lambda x: gradient(x, a), (x,), (a,)))(a, x)

    assert_close(derivatives(_pair_with(rule)), derivatives(_pair))


def test_an_unreduced_argument_must_first_be_summed():
    square, mesh = js.host("square(x: f32) -> f32")(np.square), make_mesh("explicit", x=2)
    x = put(mesh, np.arange(1, mesh.size + 1, dtype=np.float32), "x")

    def of_terms(function):
        def body(x):
            return function(jax.lax.pcast(x, "x", to="unreduced"))

        return jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P()))(x)

    with pytest.raises(js.SignatureError, match=r"square: .*jax\.lax\.psum\(x, \('x',\)\)"):
        of_terms(square)
    assert_close(of_terms(lambda x: square(jax.lax.psum(x, ("x",)))), np.sum(x.tolist())[None] ** 2)


def test_a_tap_gets_an_unreduced_array_or_says_to_sum_it():
    mesh, seen = make_mesh("explicit", x=2), []
    x = put(mesh, np.arange(2 * mesh.size, dtype=np.float32), "x")

    def tap(prepare):
        def f(x):
            total = jnp.einsum("i,i", x, x, out_sharding=P(unreduced={"x"}))
            js.tap(seen.append, prepare(total))

        with jax.set_mesh(mesh):
            js.jit(f)(x)
        js.sync()

    if jax.__version_info__ < (0, 12):
        tap(lambda total: total)
    else:
        with pytest.raises(js.SignatureError, match=r"tap\(append\): .*sum it first"):
            tap(lambda total: total)
    tap(lambda total: jax.reshard(total, P()))
    assert set(map(float, seen)) == {np.square(x.tolist()).sum()}
