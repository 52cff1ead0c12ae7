"""Which bwd rules are taken to be linear, so that the kernels in them need no rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsplice as js
from jaxsplice._autodiff.looks_linear import why_not_linear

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
    assert not why_not_linear(jaxpr, jaxpr.jaxpr.invars[:1])
    assert bool(why_not_linear(jaxpr, jaxpr.jaxpr.invars[:1], strictly=True)) != (name in LINEAR)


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


def _clip(g):
    return jnp.clip(g, -1, 1)


def _with_bwd(bwd, reference=False):
    """The pullback at X of a sine that has this rule."""
    sin = js.host("sine(x: f32[n]) -> f32[n]")(np.sin)
    sin.defvjp(lambda x: (sin(x), x), lambda x, g: (bwd(g, x),))
    if reference:
        sin.defreference(jnp.sin)
    return lambda g: jax.vjp(sin, X)[1](g)[0]


def _clip_with_rule_of_jax():
    clip = jax.custom_jvp(js.host("(g: f32) -> f32")(lambda g: np.clip(g, -1, 1)))
    clip.defjvp(lambda at, along: (clip(*at), jax.jvp(_clip, at, along)[1]))
    return clip


def _kernels_and_twins():
    largest = js.host("(g: f32[n]) -> i32")(lambda g: np.int32(g.argmax()))
    keep = js.host("(v: f32[n], i: i32) -> f32[n]")(lambda v, i: v * (np.arange(len(v)) == i))
    keep.deftranspose(lambda c, v, i: keep(c, i), wrt="v")
    is_big = js.host("(g: f32[n]) -> bool")(lambda g: g.max() > 1)
    to_bytes = js.host("(g: f32) -> i8")(lambda g: np.int8(g))
    from_bytes = js.host("(q: i8) -> f32")(np.float32)

    def halved(test):
        return lambda g: lax.while_loop(test, lambda g: g / 2, g)

    return {
        "a rule of JAX's": (_clip_with_rule_of_jax(), _clip),
        "an index": (lambda g: keep(g, largest(g)), lambda g: g * (g == g.max())),
        "a loop's test": (halved(is_big), halved(lambda g: g.max() > 1)),
        "integers": (lambda g: from_bytes(to_bytes(g)), jnp.trunc),
    }


@pytest.mark.parametrize("name", _kernels_and_twins())
def test_a_kernel_that_needs_no_rule_of_ours_is_differentiated_as_written(name):
    ours, twin = _kernels_and_twins()[name]
    at, along = (G / 2,), (5 * DG[::-1] ** 2,)
    found = jax.jvp(_with_bwd(lambda g, x: x * ours(g)), at, along)
    np.testing.assert_allclose(found, jax.jvp(lambda g: X * twin(g), at, along), rtol=1e-6)


def test_a_transpose_in_another_argument_shows_nothing():
    scaled = js.host("scaled(a: f32, g: f32) -> f32")(lambda a, g: a * np.clip(g, -1, 1))
    scaled.deftranspose(lambda c, a, g: scaled(c, g), wrt="a")
    with pytest.raises(js.Error, match="is differentiated with respect to"):
        _pushed(lambda g, x: scaled(x, g))


def test_the_branch_that_a_symbolic_zero_takes_is_the_one_that_counts():
    scale = js.host("scale(a: f32, g: f32) -> f32")(np.multiply)

    def slope(if_zero, otherwise):
        def bwd(_, g):
            is_zero = isinstance(g[1], jax.custom_derivatives.SymbolicZero)
            return ((if_zero if is_zero else otherwise)(scale(2.0, g[0])),)

        both = js.host("both(x: f32) -> (f32, f32)")(lambda x: (2 * x, x))
        both.defvjp(lambda x: (both(x.value), None), bwd, symbolic_zeros=True)
        return jax.jacfwd(jax.vjp(lambda x: both(x)[0], 1.0)[1])(3.0)

    assert slope(jnp.positive, _clip) == (2,)
    with pytest.raises(js.Error, match="scale is differentiated"):
        slope(_clip, jnp.positive)


def test_a_reference_allows_no_transpose_of_a_kernel_that_clips():
    for clip in (_kernel(lambda g: np.clip(g, -1, 1), "jvp", _clip), _clip_with_rule_of_jax()):
        pullback = _with_bwd(lambda g, x, clip=clip: jnp.cos(x) * clip(g), reference=True)
        with pytest.raises(js.Error, match="cannot be transposed"):
            jax.linear_transpose(pullback, G)(DG)


@pytest.mark.parametrize(
    "change", [lambda g, x: _clip(g), lambda g, x: g + x], ids=["clips", "adds"]
)
def test_a_reference_that_stands_in_for_another_bwd_warns(change):
    back = js.host("back(x: f32, g: f32) -> f32")(lambda x, g: np.cos(x) * g)
    pullback = _with_bwd(lambda g, x: back(x, change(g, x)), reference=True)
    for derivative in (jax.jacfwd, jax.jacrev):
        with pytest.warns(RuntimeWarning, match=r"sine uses its reference.*give rules to the"):
            derivative(pullback)(G / 2)

    back.defreference(lambda x, g: jnp.cos(x) * g)  # The advice works.
    expected = jax.jvp(lambda g: jnp.cos(X) * change(g, X), (G / 2,), (DG,))
    np.testing.assert_allclose(jax.jvp(pullback, (G / 2,), (DG,)), expected, rtol=1e-6)


def test_a_bwd_that_reverses_the_gradient_is_transposed_by_its_kernels_rule():
    back = js.host("back(x: f32, g: f32) -> f32")(lambda x, g: np.cos(x) * g)
    back.deftranspose(lambda c, x, g: back(x, c), wrt="g")
    pullback = _with_bwd(lambda g, x: -back(x, g), reference=True)
    for transposed in (jax.vjp(pullback, G)[1], jax.linear_transpose(pullback, G)):
        np.testing.assert_allclose(transposed(DG)[0], -np.cos(X) * DG, rtol=1e-6)


def test_a_reference_that_is_not_used_gives_no_warning():
    clip = _kernel(lambda g: np.clip(g, -1, 1), "vjp", _clip)
    pullback = _with_bwd(lambda g, x: jnp.cos(x) * clip(g), reference=True)
    expected = jax.jacrev(lambda g: jnp.cos(X) * _clip(g))(G * 0.4)
    np.testing.assert_allclose(jax.jacrev(pullback)(G * 0.4), expected, rtol=1e-6)


def test_a_refused_transpose_names_the_kernel_that_is_not_shown_to_be_linear():
    triple = _kernel(lambda g: 3 * g, "jvp", lambda g: 3 * g)
    pullback = _with_bwd(lambda g, x: jnp.cos(x) * triple(g) / 3, reference=True)
    with pytest.raises(js.Error, match=r"to ruled, whose rules do not show.*ruled.deftranspose"):
        jax.linear_transpose(pullback, G)(DG)
    triple.deftranspose(lambda c, g: triple(c), wrt="g")
    np.testing.assert_allclose(jax.linear_transpose(pullback, G)(DG)[0], np.cos(X) * DG, rtol=1e-6)


@pytest.mark.parametrize("last", [jax.grad, jax.jacfwd])
def test_a_reference_that_is_first_needed_at_the_third_order_warns(last):
    back = js.host("back(x: f32, g: f32) -> f32")(lambda x, g: np.cos(x) * g)
    sin, cos, op = (js.host("wave(x: f32) -> f32")(each) for each in (np.sin, np.cos, np.sin))
    back.defvjp(lambda *xs: (back(*xs), xs), lambda r, h: (-sin(r[0]) * r[1] * h, cos(r[0]) * h))
    op.defvjp(lambda x: (op(x), x), lambda x, g: (back(x, _clip(g)),))
    op.defreference(jnp.sin)
    second = jax.grad(jax.grad(lambda x: 3 * op(x) ** 2))
    np.testing.assert_allclose(second(0.7), -np.sin(0.7), rtol=1e-6)  # The cotangent is clipped.
    with pytest.warns(RuntimeWarning, match="wave uses its reference"):
        last(second)(0.7)
