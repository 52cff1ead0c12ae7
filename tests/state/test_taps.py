"""Taps fire once, in order, and copy nothing but their values."""

import re
import threading
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsplice as js
from jaxsplice._order import stuck


@pytest.mark.parametrize("how", [lambda f: f, jax.jit, js.jit], ids=["eager", "jax.jit", "js.jit"])
def test_values_arrive_as_numpy_copies_and_other_leaves_unchanged(how):
    seen, marker, big = [], object(), np.array([2**40])

    def f(x, key):
        js.tap(lambda *values: seen.append(values), {"x": x, "rest": (marker, 3, None)}, big, key)
        return js.tap(lambda: None, through={"key": key, "name": "kept"})["key"]

    key = jax.random.key(5)
    assert how(f)(jnp.arange(2, dtype=jnp.bfloat16), key) == key
    js.sync()
    ((tree, wide, bits),) = seen
    assert type(tree["x"]) is np.ndarray and tree["x"].flags.owndata
    assert (tree["x"].tolist(), tree["rest"], wide, list(bits)) == (
        [0, 1],
        (marker, 3, None),
        big,
        [0, 5],
    )


@pytest.mark.parametrize(
    "transform",
    [
        jax.jacrev,
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.jacrev(jax.checkpoint(f)),
        lambda f: jax.jacrev(jax.jacrev(jax.jit(jax.checkpoint(f)))),
        lambda f: lambda x: (push := jax.linearize(f, x)[1])(push(x)),
        lambda f: jax.jacrev(lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0]),
    ],
)
@pytest.mark.parametrize("how", [lambda f: f, js.jit], ids=["eager", "js.jit"])
def test_taps_are_transparent_to_derivatives(transform, how):
    seen, x = [], jnp.array([0.5, 1.0])

    def f(x):
        y = jnp.sin(x)
        return jnp.exp(js.tap(seen.append, y, after=2 * y, through=y))

    np.testing.assert_allclose(
        how(transform(f))(x), transform(lambda x: jnp.exp(jnp.sin(x)))(x), rtol=1e-6
    )
    js.sync()
    np.testing.assert_allclose(seen, [np.sin(x)], rtol=1e-6)


def test_through_is_its_own_transpose():
    f = jax.linear_transpose(lambda x: 3 * js.tap(print, x, through=x), 1.0)
    assert f(2.0) == (6,)


def test_vmap_fires_once_with_the_whole_batch():
    seen, x = [], jnp.arange(6).reshape(2, 3)
    y = jax.jit(jax.vmap(lambda c: js.tap(lambda *v: seen.append(v), c, x[0, 0], through=c), 1, 1))(
        x
    )
    js.sync()
    ((batch, shared),) = seen
    np.testing.assert_array_equal([y, batch.T], [x, x])
    assert shared.shape == ()


def test_after_and_through_wait_and_taps_never_overlap(jit):
    events = []

    def stage(name, seconds):
        def run(*args):
            events.append(f"{name} starts")
            time.sleep(seconds)
            events.append(f"{name} ends")
            return 0.0

        return run

    make, use = (js.host("(x: f32) -> f32")(stage(name, 0.03)) for name in ("make", "use"))

    @jit
    def f(x):
        y = make(x)
        js.tap(stage("after", 0.03), after=y)
        return use(js.tap(stage("through", 0.03), through=y))

    f(1.0).block_until_ready()
    names = ("make", "after", "through", "use")
    assert events == [f"{name} {moment}" for name in names for moment in ("starts", "ends")]


@pytest.mark.parametrize("option", ["after", "through"])
def test_nothing_is_copied(option, jit):
    addresses = []
    make = js.host("(x: f32[n]) -> f32[n]", out=True)(
        lambda x, out: addresses.append(out.ctypes.data)
    )
    use = js.host("(y: f32[n]) -> f32")(lambda y: addresses.append(y.ctypes.data) or 0)

    def f(x):
        y = make(x)
        passed = js.tap(lambda: None, **{option: y})
        return use(y if passed is None else passed)

    def copies(f):
        text = jit(f).lower(x).compile().as_text()
        return len(re.findall(r"= f32\[4096\].* (copy|fusion)\(", text[text.index("ENTRY") :]))

    x = jnp.ones(4096)
    assert copies(f) == copies(lambda x: use(make(x))) == 0
    jit(f)(x).block_until_ready()
    if jax.default_backend() == "cpu":  # In a GPU program they are those of pinned copies.
        assert addresses[0] == addresses[1]


@pytest.mark.parametrize("holder", [types.ModuleType("holder"), type("Holder", (), {})])
@pytest.mark.cpu_only("a GPU program's taps run before the call returns its arrays")
def test_an_unready_array_is_found_on_a_module_or_class(holder):
    inside, may_end, threads = threading.Event(), threading.Event(), []

    def report(_):
        threads.append(threading.get_ident())
        inside.set()
        may_end.wait(20)
        return holder.latest

    holder.latest = None
    holder.latest = js.jit(lambda m: js.tap(report, m[0, 0], through=m @ m))(jnp.eye(200))
    try:
        inside.wait(20)
        assert stuck.report_if_stuck("tap(report)", *threads)
    finally:
        may_end.set()


def test_a_traced_ref_is_refused_with_advice_that_works(jit):
    ref, seen = jax.new_ref(jnp.ones(2)), []
    with pytest.raises(js.SignatureError, match=r"tap\(append\).*pass ref\[\.\.\.\]"):
        jit(lambda ref: js.tap(seen.append, {"state": ref}))(ref)
    jit(lambda ref: js.tap(seen.append, ref[...]))(ref)
    js.sync()
    assert [each.tolist() for each in seen] == [[1, 1]]


def test_a_callable_whose_missing_attributes_are_key_errors(jit):
    class Settings(dict):
        __getattr__ = dict.__getitem__
        __hash__ = object.__hash__

        def __call__(self, x):
            self["seen"] = float(x)

    settings = Settings()
    jit(lambda x: js.tap(settings, x))(2.0)
    js.sync()
    assert settings.seen == 2
