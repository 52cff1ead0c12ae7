import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import assert_close, assert_same_derivatives, like

import jaxsplice as js
from jaxsplice._ops import differences


def mixed(xp, a, k, z):
    return (
        xp.sin(a * k).sum(0) * abs(z),
        xp.exp(1j * z * k) + xp.conj(z),
        (a > 0).sum().astype("i4"),
    )


@pytest.fixture
def pair():
    op = js.host("mixed(a: T[m, n], k: T, z: T.complex) -> (T[n], T.complex, i32)")(
        lambda *xs: mixed(np, *xs)
    )
    op.def_finite_differences()
    return (lambda *xs: op(*xs)[:2]), (lambda *xs: mixed(jnp, *xs)[:2])


@pytest.mark.parametrize(("real", "tolerance"), [("f8", 1e-9), ("f4", 1e-3)])
def test_both_modes_have_the_stated_accuracy(pair, x64, real, tolerance):
    arguments = like((np.zeros((2, 3), real), np.zeros((), real), np.zeros((), real) * 1j), 0)
    assert_same_derivatives(*pair, arguments, "f", "r", tolerance=tolerance)


def test_transformations(pair, x64):
    ours, twin = (lambda a, k, f=f: f(a, k, 0.5 + 1j)[0] for f in pair)
    a, k = like((np.zeros((4, 2, 3)), 0.0), 0)
    for transform in (
        jax.jacfwd,
        jax.jacrev,
        lambda f: jax.grad(lambda a, k: jax.checkpoint(f)(a, k).sum(), 1),
        lambda f: lambda a, k: jax.linearize(f, a, k)[1](a, k),
        lambda f: lambda a, k: jax.jvp(f, (a, k), (0 * a, 0.0)),
        lambda f: lambda a, k: jax.tree.map(lambda y: y * 1e-30, jax.jvp(f, (a, k), (a * 1e30, k))),
    ):
        assert_close(*(jax.vmap(transform(f), (0, None))(a, k) for f in (ours, twin)), 1e-8)


def test_all_points_go_in_one_call(x64, monkeypatch):
    shapes = []

    @js.host("total(x: T[..., n]) -> T[...]")
    def total(x):
        shapes.append(x.shape)
        return (x**3).sum(-1)

    total.def_finite_differences()
    x = jnp.arange(5.0)
    assert_close(jax.jit(jax.grad(total))(x), 3 * x * x, 1e-9)
    assert shapes == [(5, 2, 5)]
    monkeypatch.setattr(differences, "CHUNK_BYTES", 200)
    assert_close(jax.jit(jax.grad(lambda x: 2 * total(x)))(x), 6 * x * x, 1e-9)
    assert max(np.prod(each) for each in shapes[1:]) == 2 * 2 * 5
    assert jax.grad(total)(jnp.zeros(0)).shape == (0,)
    assert jax.jvp(total, (jnp.zeros(0),), (jnp.zeros(0),))[1] == 0


def test_a_given_step(x64):
    cube = js.host("cube(x: T[...]) -> T[...]")(lambda x: x**3)
    cube.def_finite_differences(0.5)
    assert jax.grad(cube)(2.0) == jax.jvp(cube, (2.0,), (1.0,))[1] == 2.5**3 - 1.5**3
    # A step that is lost in rounding must not pass for a slope of zero.
    assert np.isnan(jax.grad(cube)(1e20)) and np.isnan(jax.jvp(cube, (1e20,), (1.0,))[1])
    for step in (0, -1.0, np.nan, "small"):
        with pytest.raises(js.SignatureError, match="step= takes a positive number"):
            cube.def_finite_differences(step)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_a_second_order_needs_a_reference(x64, outer, inner):
    sin = js.host("sin(x: T[...]) -> T[...]")(np.sin)
    sin.def_finite_differences()
    with pytest.raises(js.Error, match="only first derivatives"):
        outer(inner(sin))(1.0)
    sin.defreference(jnp.sin)
    assert outer(inner(sin))(1.0) == pytest.approx(-np.sin(1), 1e-8)


def test_a_read_is_differentiated_before_a_later_write(x64):
    @js.resource
    class Scale:
        def __init__(self):
            self.factor = 3.0

        @js.method("(x: f64) -> f64", const=True)
        def of(self, x):
            return self.factor * x

        @js.method("(factor: f64)")
        def set(self, factor):
            self.factor = float(factor)

    with pytest.raises(js.SignatureError, match="side effects"):
        Scale.set.def_finite_differences()
    Scale.of.def_finite_differences()
    scale = Scale()
    _, pullback = jax.vjp(scale.of, 1.0)
    scale.set(10.0)
    assert pullback(1.0)[0] == pytest.approx(3, 1e-9)


def test_what_is_not_finite_spoils_nothing_else(x64):
    @js.host("bounded(x: T[2]) -> (T, T)")
    def bounded(x):
        return np.minimum(x[0], x[1]) ** 2, np.nan * x[0]

    bounded.def_finite_differences()
    x = jnp.array([3.0, np.inf])
    assert jax.grad(lambda x: bounded(x)[0])(x)[0] == pytest.approx(6, 1e-9)
    assert jax.jvp(bounded, (x,), (jnp.array([1.0, 0]),))[1][0] == pytest.approx(6, 1e-9)


def test_a_gradient_moves_each_argument_by_the_step_for_its_type(x64):
    wave = js.host("wave(x: f64, k: f32) -> f64")(lambda x, k: np.sin(x * k))
    wave.def_finite_differences()
    assert jax.grad(wave, (0, 1))(1.0, np.float32(2))[0] == pytest.approx(2 * np.cos(2), 1e-9)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_a_second_order_where_a_tangent_or_cotangent_is_zero(outer, inner):
    sin = js.host("sin(x: T[...]) -> T[...]")(np.sin)
    sin.def_finite_differences()
    sin.defreference(jnp.sin)
    second = jax.jit(outer(inner(lambda x: sin(x) ** 2 + 3 * sin(x * x))))
    assert second(0.0) == pytest.approx(8, 1e-3)


@pytest.mark.parametrize("reference", [False, True])
def test_a_pullback_is_linear_even_at_zero(reference):
    def twin(x, w, xp=jnp):
        return xp.sin(x) * w

    op = js.host("wave(x: T[n], w: T) -> T[n]")(lambda x, w: twin(x, w, np))
    op.def_finite_differences()
    if reference:
        op.defreference(twin)

    def derivatives(f, x):
        pullback = jax.vjp(f, x, 2.0)[1]
        transposed = jax.linear_transpose(pullback, x)((x, 1.0))
        return transposed, jax.jvp(pullback, (0 * x,), (x,))[1], jax.jacrev(pullback)(0 * x)

    x = jnp.arange(6.0).reshape(2, 3) / 4
    assert_close(*(jax.jit(derivatives, static_argnums=0)(f, x) for f in (op, twin)), 1e-3)


@pytest.mark.several_devices
def test_a_constant_beside_a_batch_on_an_explicit_axis():
    wave = js.host("wave(x: T, w: T) -> T")(lambda x, w: np.sin(x) * w)
    wave.def_finite_differences()
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x", axis_types=(jax.sharding.AxisType.Explicit,))
    x = jax.device_put(jnp.ones(2), jax.NamedSharding(mesh, jax.P("x")))
    with jax.set_mesh(mesh):
        found = jax.jit(jax.grad(lambda x, w: wave(x, w).sum(), (0, 1)))(x, 2.0)
    np.testing.assert_allclose(np.hstack(found), 2 * np.array([*np.cos([1, 1]), np.sin(1)]), 1e-3)
