"""A derivative that reads an object again warns if the object was written to in between."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsplice as js


@js.resource
class LU:
    @js.method("(a: f32)")
    def factor(self, a):
        self.a = float(a)

    @js.method("(b: f32) -> f32", const=True)
    def solve(self, b):
        return b / self.a


LU.solve.deftranspose(lambda g, lu, b: lu.solve(g), wrt="b")


def step(lu, a, b):
    lu.factor(a)
    return lu.solve(b)


def unrolled(first, second):
    return lambda b: step(second, 5.0, step(first, 2.0, b))


def scanned(lu):
    return lambda b: lax.scan(lambda b, a: (step(lu, a, b), None), b, jnp.array([2.0, 5.0]))[0]


def pulled_back_later(lu):
    _, pullback = jax.vjp(lambda b: step(lu, 2.0, b), 1.0)
    lu.factor(5.0)
    return pullback(1.0)


def pushed_forward_later(lu):
    _, push = jax.linearize(lambda b: step(lu, 2.0, b), 1.0)
    lu.factor(5.0)
    return push(1.0)


STALE = {
    "eager": lambda lu: jax.grad(unrolled(lu, lu))(1.0),
    "jit": lambda lu: js.jit(jax.grad(unrolled(lu, lu)))(1.0),
    "vmap": lambda lu: jax.grad(lambda b: unrolled(lu, lu)(b * jnp.ones(3)).sum())(1.0),
    "checkpoint": lambda lu: jax.grad(jax.checkpoint(unrolled(lu, lu)))(1.0),
    "scan": lambda lu: jax.jit(jax.grad(scanned(lu)))(1.0),
    "vjp": pulled_back_later,
    "linearize": pushed_forward_later,
}


@pytest.mark.parametrize("case", STALE)
def test_a_write_between_the_passes_warns(case):
    with pytest.warns(RuntimeWarning, match=r"LU\.solve: its object was written to"):
        STALE[case](LU())
        js.sync()


@pytest.mark.parametrize("how", [lambda f: f, jax.jit, js.jit], ids=["eager", "jax.jit", "js.jit"])
def test_nothing_warns_without_need(how):
    lu, two = LU(), unrolled(LU(), LU())
    with warnings.catch_warnings(action="error"):
        slopes = [
            how(jax.grad(two))(1.0),
            how(jax.grad(jax.grad(lambda b: two(b) ** 2 * 5)))(1.0),
            how(jax.vmap(jax.grad(lambda b: lu.solve(b))))(step(lu, 10.0, jnp.ones(1)))[0],
            how(lambda b: jax.jvp(unrolled(lu, lu), (b,), (1.0,))[1])(1.0),
        ]
        js.sync()
    np.testing.assert_allclose(slopes, 0.1, rtol=1e-6)
