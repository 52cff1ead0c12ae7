"""Which bwd rules are taken to be linear, so that the kernels in them need no rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsplice as js
from jaxsplice._autodiff.looks_linear import looks_linear

X, G, DG = np.float32([[0.5, -1, 2], [1, -2, 3], [0.3, 0.7, -1.1]])
_add = js.host("add(a: f32, b: f32) -> f32")(np.add)


def _thrice(step, *carry):
    counted = lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, step(*c[1])), (0, carry))
    return counted[1][0]


LINEAR = {
    "beside a factor from a call": lambda g, x: jnp.multiply(*jax.jit(lambda: (g + g, x * x))()),
    "beside a factor from a scan": lambda g, x: jnp.multiply(
        *lax.scan(lambda c, _: ((2 * c[0], jnp.sin(c[1])), None), (g, x), length=2)[0]
    ),
    "beside a factor from a cond": lambda g, x: jnp.multiply(
        *lax.cond(x[0] > 0, lambda: (g, x), lambda: (0 * x, -x))
    ),
    "in a while_loop": lambda g, x: _thrice(lambda a, b: (a * b + g, b + 1), g, x),
    "among zeros": lambda g, x: sum([jnp.where(x > 0, g, 0), jnp.pad(g[1:], (0, 1))]),
    "added to zeros": lambda g, x: jnp.zeros(3).at[jnp.array([0, 0, 2])].add(g),
    "among NumPy's zeros": lambda g, x: jnp.where(x > 0, g, np.zeros(3, "f")),
    "through a barrier": lambda g, x: jnp.multiply(*lax.optimization_barrier((g, x))),
    "taken": lambda g, x: jnp.take(g, jnp.argsort(x)).at[0].multiply(x[1]),
    "a pullback": lambda g, x: jax.vjp(lambda x: jnp.sort(x) * x.max(), x)[1](g)[0],
}
WITH_OFFSET = {
    "decay": lambda g, x: g + x / 10,
    "where": lambda g, x: jnp.where(x > 0, g, x),
    "at.multiply": lambda g, x: x.at[0].multiply(g[0]),
    "fill": lambda g, x: jnp.take(g, jnp.array([0, 1, 7]), fill_value=1.0),
    "a kernel of a constant zero": lambda g, x: g + _add(x, 0.0),
    "set": lambda g, x: g.at[0].set(1),
    "scan": lambda g, x: lax.scan(lambda c, _: (c + g, None), x, length=2)[0],
    "cond": lambda g, x: lax.cond(x[0] > 1, lambda: g, lambda: x),
}
NOT_LINEAR = {
    "at.max": lambda g, x: g.at[1].max(0),
    "at.apply": lambda g, x: g.at[1].apply(jnp.sin),
    "reduce": lambda g, x: x * lax.reduce(g, 1.0, lambda a, b: a * b, (0,)),
    "in a later round": lambda g, x: _thrice(lambda a, b, c: (jnp.tanh(b), c, c), x, x, g),
    "a power by a loop": lambda g, x: _thrice(lambda a: (a * g,), x),
}


def _pushed(bwd):
    """The derivative of a pullback in its cotangent, which first passes a kernel with no rule."""
    twice, back = (js.host(f"{name}(x: f32[n]) -> f32[n]")(lambda x: 2 * x) for name in ("f", "b"))
    twice.defvjp(lambda x: (twice(x), x), lambda x, g: (bwd(back(g), x),))
    return jax.jit(lambda x: jax.jvp(jax.vjp(twice, x)[1], (G,), (DG,))[1][0])(X)


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_rule_needs_no_other(name):
    expected = jax.jit(lambda x: jax.jvp(lambda g: LINEAR[name](2 * g, x), (G,), (DG,))[1])(X)
    np.testing.assert_allclose(_pushed(LINEAR[name]), expected, rtol=1e-5)


@pytest.mark.parametrize("name", NOT_LINEAR | WITH_OFFSET)
def test_any_other_rule_needs_one_for_its_kernel(name):
    with pytest.raises(js.Error, match="b is differentiated with respect to 'x'"):
        _pushed((NOT_LINEAR | WITH_OFFSET)[name])


@pytest.mark.parametrize("name", LINEAR | WITH_OFFSET)
def test_an_offset_is_noticed(name):
    jaxpr = jax.make_jaxpr((LINEAR | WITH_OFFSET)[name])(G, X)
    assert looks_linear(jaxpr, jaxpr.jaxpr.invars[:1])
    assert looks_linear(jaxpr, jaxpr.jaxpr.invars[:1], strictly=True) == (name in LINEAR)


def test_a_kernel_that_is_given_a_zero_cotangent_adds_no_offset():
    both = js.host("both(x: f32) -> (f32, f32)")(lambda x: (2 * x, 3 * x))
    scale = js.host("scale(a: f32, g: f32) -> f32")(np.multiply)
    both.defvjp(lambda x: (both(x), None), lambda _, g: (scale(2.0, g[0]) + scale(3.0, g[1]),))
    assert jax.jacfwd(jax.vjp(lambda x: both(x)[0], 1.0)[1])(1.0) == (2,)


def _kernel(function, rule, in_jax):
    """An op with one rule, which is that of `in_jax`."""
    op = js.host("ruled(g: f32) -> f32")(function)
    if rule == "jvp":
        op.defjvp(lambda at, along: (op(*at), jax.jvp(in_jax, tuple(at), tuple(along))[1]))
    elif rule == "vjp":
        op.defvjp(lambda g: (op(g), g), lambda g, c: jax.vjp(in_jax, g)[1](c))
    elif rule == "transpose":
        op.deftranspose(lambda c, g: in_jax(c), wrt="g")
    else:
        op.defreference(in_jax)
    return op


def _inside_a_pullback(op):
    return lambda g, x: jax.vjp(op, x)[1](g)[0]


@pytest.mark.parametrize("rule", ["transpose", "reference"])
def test_a_kernel_that_is_shown_to_be_linear_removes_nothing(rule):
    triple = _kernel(lambda g: 3 * g, rule, lambda g: 3 * g)
    np.testing.assert_allclose(_pushed(lambda g, x: triple(g)), 6 * DG, rtol=1e-6)
    np.testing.assert_allclose(_pushed(_inside_a_pullback(triple)), 6 * DG, rtol=1e-6)


@pytest.mark.parametrize("rule", ["jvp", "vjp", "reference"])
def test_a_kernel_whose_rule_is_not_linear_is_not_taken_to_be(rule):
    clip = _kernel(lambda g: np.clip(g, -1, 1), rule, lambda g: jnp.clip(g, -1, 1))
    outer = js.host("outer(x: f32) -> f32")(lambda x: x)
    outer.defvjp(lambda x: (outer(x), None), lambda _, g: (clip(_add(g, g)),))
    for bwd in (lambda g, x: clip(g), _inside_a_pullback(outer)):
        with pytest.raises(js.Error, match="b is differentiated with respect to 'x'"):
            _pushed(bwd)


@pytest.mark.parametrize("rule", ["jvp", "vjp"])
@pytest.mark.parametrize(
    ("function", "in_jax"),
    [(np.round, lambda g: g), (np.sign, jnp.sign), (lambda g: 3 * g + 1, lambda g: 3 * g + 1)],
    ids=["straight through", "steps", "offset"],
)
def test_a_constant_derivative_does_not_show_that_a_kernel_is_linear(rule, function, in_jax):
    op = _kernel(function, rule, in_jax)
    with pytest.raises(js.Error, match="b is differentiated with respect to 'x'"):
        _pushed(lambda g, x: op(g))


@pytest.mark.parametrize("reference", [False, True])
def test_a_rule_may_insist_on_a_symbolic_zero(reference):
    both = js.host("both(x: f32) -> (f32, f32)")(lambda x: (np.sin(x), x))
    scale = js.host("scale(a: f32, g: f32) -> f32")(np.multiply)

    def bwd(x, g):
        if not isinstance(g[1], jax.custom_derivatives.SymbolicZero):
            raise NotImplementedError("the second result has no derivative")
        return (scale(jnp.cos(x), g[0]),)

    both.defvjp(lambda x: (both(x.value), x.value), bwd, symbolic_zeros=True)
    if reference:
        both.defreference(lambda x: (jnp.sin(x), x))
    pullback = jax.vjp(lambda x: both(x)[0], 0.5)[1]
    np.testing.assert_allclose([pullback(1.0), jax.jacfwd(pullback)(2.0)], np.cos(0.5), rtol=1e-6)
    with pytest.raises(NotImplementedError, match="the second result"):
        jax.grad(lambda x: both(x)[1])(0.5)
