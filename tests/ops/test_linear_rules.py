"""Derivatives that need no rule beyond those of the first order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsplice as js

X, G = jnp.array([0.3, 1.0]), jnp.array([2.0, -1.0])


def _wave(jvp=True, reference=False, foreign=True):
    wave = js.host("wave(x: T) -> T")(np.sin)
    fused = js.host("fused(x: T, dx: T) -> (T, T)")(lambda x, dx: (np.sin(x), np.cos(x) * dx))
    back = js.host("back(x: T, g: T) -> T")(lambda x, g: np.cos(x) * g)
    wave.defvjp(lambda x: (wave(x), x), lambda x, g: (back(x, g) if foreign else jnp.cos(x) * g,))
    if jvp:
        wave.defjvp(lambda xs, dxs: fused(*xs, *dxs))
    if reference:
        wave.defreference(jnp.sin)
    return wave


def _pullback(f):
    return jax.vjp(f, X)[1]


def _assert_same(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


FORWARD = {
    "jvp": lambda f: jax.jvp(_pullback(f), (G,), (X,)),
    "jacfwd": lambda f: jax.jacfwd(_pullback(f))(G),
    "jvp twice": lambda f: jax.jacfwd(jax.jacfwd(lambda g: _pullback(f)(g * g)))(G),
}
REVERSE = {
    "transpose": lambda f: jax.linear_transpose(_pullback(f), G)((X,)),
    "jacrev": lambda f: jax.jacrev(_pullback(f))(G),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(lambda g: (_pullback(f)(g)[0] ** 2).sum()))(G),
}
PUSHFORWARD = {
    "jvp of linearize": lambda f: jax.jvp(jax.linearize(f, X)[1], (G,), (X,)),
    "transpose of jvp": lambda f: jax.linear_transpose(lambda t: jax.jvp(f, (X,), (t,))[1], X)(G),
}
CASES = FORWARD | REVERSE | PUSHFORWARD


@pytest.mark.parametrize(
    ("rules", "names"),
    [
        ({}, CASES),
        ({"reference": True}, CASES),
        ({"jvp": False}, FORWARD),
        ({"jvp": False, "reference": True}, CASES),
        ({"jvp": False, "foreign": False}, FORWARD | REVERSE),
        ({"jvp": False, "foreign": False, "reference": True}, CASES),
    ],
)
def test_a_pullback_is_linear_in_its_cotangent(rules, names):
    def everything(f):
        return jax.jit(lambda: [CASES[name](f) for name in names])()

    _assert_same(everything(_wave(**rules)), everything(jnp.sin))


def test_what_does_need_a_rule_is_refused():
    with pytest.raises(js.Error, match=r"back is differentiated with respect to 'x'"):
        jax.jacfwd(jax.grad(_wave()))(1.0)
    with pytest.raises(js.Error, match="back"):
        REVERSE["transpose"](_wave(jvp=False))


def test_a_backward_kernel_that_reads_no_residual_has_second_derivatives():
    triple, back = (js.host("(x: f32) -> f32")(lambda x: 3 * x) for _ in range(2))
    triple.defvjp(lambda x: (triple(x), None), lambda _, g: (back(g),))
    triple.defjvp(lambda xs, dxs: (triple(*xs), back(*dxs)))
    assert jax.hessian(lambda x: triple(x) ** 2)(1.0) == 18


@pytest.mark.parametrize("reference", [False, True])
def test_a_rule_that_clips_its_cotangent_is_differentiated_as_written(reference):
    same = js.host("(x: f32) -> f32")(lambda x: x)
    same.defvjp(lambda x: (same(x), None), lambda _, g: (jnp.clip(g, -1, 1),))
    if reference:
        same.defreference(lambda x: x)
    assert jax.jvp(jax.vjp(same, 1.0)[1], (0.5,), (5.0,))[1] == (5,)


ALTERED = {
    "clipped before": lambda back, x, g: back(x, jnp.clip(g, -1, 1)),
    "clipped after": lambda back, x, g: jax.jit(lambda: jnp.clip(back(x, g), -1, 1))(),
    "normalised": lambda back, x, g: back(x, g / (1 + g * g)),
    "reversed": lambda back, x, g: -back(x, g),
}


def test_a_rule_that_compares_its_cotangent_is_not_transposed():
    wave = _wave(jvp=False, reference=True)
    wave.defvjp(lambda x: (wave(x), x), lambda x, g: (jnp.where(g == 0, 0, jnp.cos(x) * g),))
    with pytest.raises(js.Error, match=r"pullback of wave cannot be transposed.*jax\.vjp"):
        REVERSE["transpose"](wave)
    _assert_same(jax.vjp(_pullback(wave), G)[1]((X,)), REVERSE["transpose"](jnp.sin))


def _with_bwd(bwd):
    same = js.host("same(x: f32[n]) -> f32[n]")(lambda x: x)
    same.defvjp(lambda x: (same(x), None), lambda _, g: (bwd(g),))
    same.defreference(lambda x: x)
    return jax.vjp(same, jnp.ones(2))[1]


MATRIX = np.array([[4, 1], [1, 3]], np.float32)
SOLVERS = {
    "lstsq": jnp.linalg.lstsq,
    "cg": lambda a, b: jax.scipy.sparse.linalg.cg(lambda v: a @ v, b),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_a_rule_that_solves_for_its_cotangent_is_transposed(name):
    pullback, g = _with_bwd(lambda g: SOLVERS[name](MATRIX, g)[0]), jnp.array([1.0, 2.0])
    (found,) = jax.jit(jax.linear_transpose(pullback, g))((g,))
    np.testing.assert_allclose(found, np.linalg.solve(MATRIX.T, g), rtol=1e-4)


def test_a_rule_that_squares_its_cotangent_in_a_later_step_is_not_transposed():
    pullback = _with_bwd(lambda g: jax.lax.scan(lambda c, x: (c + x, c * c + c), 0.0, g)[1])
    with pytest.raises(js.Error, match="pullback of same cannot be transposed"):
        jax.linear_transpose(pullback, jnp.ones(2))((jnp.ones(2),))


def _altered(bwd, back_has_vjp):
    """A sine whose `bwd` is not the transpose of its JVP, and the same in JAX."""
    wave, twin = _wave(), jax.custom_vjp(lambda x: jnp.sin(x))
    back = js.host("back(x: T, g: T) -> T")(lambda x, g: np.cos(x) * g)
    if back_has_vjp:
        back.defvjp(lambda x, g: (back(x, g), x), lambda x, c: (None, back(x, c)))
    wave.defvjp(lambda x: (wave(x), x), lambda x, g: (bwd(back, x, g),))
    twin.defvjp(lambda x: (twin(x), x), lambda x, g: (bwd(lambda x, g: jnp.cos(x) * g, x, g),))
    return wave, twin


@pytest.mark.parametrize("name", ALTERED)
def test_a_rule_that_alters_its_cotangent_beside_a_kernel(name):
    def penalty(f):
        return jax.grad(lambda w: jax.grad(lambda x: w * f(x))(0.5))(3.0)

    def forward(f):
        return jax.jvp(jax.vjp(f, 0.5)[1], (3.0,), (2.0,))

    _assert_same(*map(penalty, _altered(ALTERED[name], back_has_vjp=True)))
    wave, twin = _altered(ALTERED[name], back_has_vjp=False)
    if name == "reversed":
        _assert_same(forward(wave), forward(twin))
        return
    for derivative in (penalty, forward):
        with pytest.raises(js.Error, match="back is differentiated with respect to 'g'"):
            derivative(wave)


def test_a_pullback_has_second_derivatives_inside_shard_map():
    def second(f):
        def body(x):
            return jax.hessian(lambda g: (jax.vjp(f, x)[1](g)[0] ** 3).sum())(x)

        mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
        return jax.jit(jax.shard_map(body, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")))(X)

    _assert_same(second(_wave(reference=True)), second(jnp.sin))


def test_the_backsolve_adjoint_of_diffrax():
    import diffrax

    def gradient(f):
        term = diffrax.ODETerm(lambda t, y, _: f(y))
        solve = {"t0": 0, "t1": 1, "dt0": 0.1, "adjoint": diffrax.BacksolveAdjoint()}
        return jax.grad(lambda y: diffrax.diffeqsolve(term, diffrax.Heun(), y0=y, **solve).ys[0])

    _assert_same(gradient(_wave())(jnp.array(1.0)), gradient(jnp.sin)(jnp.array(1.0)))


@pytest.mark.parametrize("reference", [False, True])
def test_rules_run_under_the_x64_setting_of_the_call(reference):
    wave = _wave(reference=reference)

    def local(f, x):
        with jax.enable_x64(True):
            x = x.astype("float64")
            found = jax.jvp(f, (x,), (x,))[1], jax.vjp(f, x)[1](x)[0], jax.jacfwd(f)(x[0])
            return [each.astype("float32") for each in found]

    _assert_same(jax.jit(lambda x: local(wave, x))(X), [np.cos(X) * X, np.cos(X) * X, np.cos(X[0])])


def test_a_backward_kernel_that_clips_is_differentiated_by_its_own_vjp():
    clip = js.host("clip(g: f32) -> f32")(lambda g: np.clip(g, -1, 1))
    clip.defvjp(lambda g: (clip(g), g), lambda g, c: (c * (abs(g) < 1),))
    same = js.host("same(x: f32) -> f32")(lambda x: x)
    same.defvjp(lambda x: (same(x), None), lambda _, g: (clip(g),))
    mixed = jax.grad(lambda w: jax.grad(lambda x: w * same(x))(0.5))
    assert (mixed(0.5), mixed(3.0)) == (1, 0)
