"""Our effect beside JAX's own machinery: its callbacks, hoisting, NaN search and program text."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from resources import PythonStore, pushed
from support import plain_jit, run_python

import jaxsplice as js


@pytest.mark.parametrize("tap_first", [False, True])
def test_our_effect_does_not_pass_for_jaxs(tap_first):
    seen = []

    def f(x):
        calls = [lambda: io_callback(seen.append, None, 1), lambda: js.tap(lambda: None)]
        for each in calls[:: -1 if tap_first else 1]:
            each()
        return jnp.sin(x)

    with pytest.raises(NotImplementedError, match="Effects not supported"):
        jax.grad(jax.checkpoint(f))(1.0)
    js.jit(f)(1.0)
    jax.effects_barrier()
    assert seen == [1]


def test_jaxs_own_callbacks_stay_in_a_scan_beside_a_tap():
    seen = []

    def step(x, _):
        js.tap(seen.append, "tap")
        io_callback(lambda: seen.append("bare"), None)
        jax.jit(lambda: io_callback(lambda: seen.append("jit"), None))()
        return 2 * x, None

    assert jax.jit(jax.grad(lambda x: lax.scan(step, x, length=3)[0]))(1.0) == 8
    jax.effects_barrier()
    assert sorted(seen) == sorted(["tap", "bare", "jit"] * 3)


@pytest.mark.parametrize(
    "derivative",
    [
        jax.grad,
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: lambda x: jax.linearize(f, x)[1](1.0),
    ],
    ids=["grad", "checkpoint", "linearize"],
)
def test_a_custom_vmap_that_only_taps_runs_in_the_forward_pass(derivative):
    seen = []

    def f(x):
        jax.custom_batching.sequential_vmap(lambda x: js.tap(seen.append, x))(x)
        js.tap(seen.append, 0)
        return x * x

    assert js.jit(jax.vmap(derivative(f)))(jnp.array([1.0, 2.0])).tolist() == [2, 4]
    js.sync()
    assert seen == [1, 2, 0]


def test_a_custom_vjp_that_only_taps_keeps_its_place_in_a_second_derivative():
    seen = []
    log = jax.custom_vjp(lambda x: js.tap(seen.append, x))
    log.defvjp(lambda x: (js.tap(seen.append, x), None), lambda *_: (None,), optimize_remat=True)
    assert jax.grad(jax.grad(lambda x: (log(x), js.tap(seen.append, 0), x * x)[-1]))(1.0) == 2
    assert seen == [1, 0]


def test_a_checkpoint_of_a_scan_with_a_tap_and_a_reference(jit):
    options = {"grad": False} if jax.__version_info__ >= (0, 12, 2) else {}
    factor, seen = jax.new_ref(jnp.float32(1), **options), []

    def step(x, _):
        js.tap(seen.append, x)
        factor[...] += 1
        return x * factor[...], None

    assert jit(jax.grad(jax.checkpoint(lambda x: lax.scan(step, x, length=3)[0])))(1.0) == 24
    js.sync()
    assert (seen, factor[...]) == ([1, 2, 6], 4)


COUNTING_LOOPS = {
    "scan of the argument": lambda step, x: lax.fori_loop(0, 3, lambda _, c: step(c), x),
    "scan of a constant": lambda step, x: x * lax.fori_loop(0, 3, lambda _, c: step(c), 1.0),
    "while_loop": lambda step, x: x * lax.while_loop(lambda c: c < 8, step, 1.0),
    "in a jit": lambda step, x: jax.jit(lambda: lax.fori_loop(0, 3, lambda _, c: step(c), x))(),
}


@pytest.mark.parametrize("name", COUNTING_LOOPS)
def test_a_checkpoint_sees_what_a_loop_with_a_tap_wrote_to_a_reference(jit, name):
    seen = []

    def f(x):
        count = jax.new_ref(0.0)

        def step(c):
            count[...] += 1
            js.tap(seen.append, c)
            return 2 * c

        return COUNTING_LOOPS[name](step, x) * count[...]

    if name == "while_loop":  # The reference has a tangent, so the loop is differentiated.
        with pytest.raises(js.Error, match=r"while_loop .* cannot be linearized"):
            jit(jax.grad(jax.checkpoint(f)))(1.0)
        return
    assert jit(jax.grad(jax.checkpoint(f)))(1.0) == 8 * 3
    js.sync()
    assert seen == [1, 2, 4]


def with_a_callback(f):
    return lambda *args: (jax.debug.callback(lambda: None), f(*args))[1]


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, with_a_callback], ids=["plain", "jit", "callback"]
)
def test_pure_work_is_still_hoisted_out_of_a_scan_with_a_tap(wrap):
    seen = []

    def gradient(tap):
        def step(w, x):
            if tap:
                js.tap(seen.append, "first")
                js.tap(seen.append, w[0, 0])
            return jnp.tanh(x @ jnp.tanh(w))

        def loss(w, x):
            return lax.scan(lambda x, _: (wrap(step)(w, x), None), x, length=200)[0].sum()

        arguments = jnp.eye(64) + 0.5, jnp.full(64, 0.01)
        compiled = jax.jit(jax.grad(loss)).lower(*arguments).compile()
        return compiled(*arguments), compiled.memory_analysis().temp_size_in_bytes

    (expected, plain), (found, tapped) = gradient(False), gradient(True)
    js.sync()
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert tapped <= 1.1 * plain
    assert seen == ["first", 1.5] * 200


@pytest.mark.parametrize(
    "inside", [lambda f: f, js.jit, plain_jit], ids=["bare", "js.jit", "jax.jit"]
)
def test_looking_for_a_nan_repeats_nothing(Store, jit, inside):
    store, seen = Store(), []
    record = inside(lambda: (store.push(1), js.tap(seen.append, 1))[0])
    step = jit(lambda x: (record(), jnp.log(x + 0 * store.peek()))[1])
    cause = r"Store\.push, tap\(append\), which must not be" if inside is plain_jit else "in log"
    with jax.debug_nans(True):
        for x in (-1.0, 1.0, -1.0):  # The last takes JAX's fast path.
            with (
                pytest.raises(FloatingPointError, match=cause)
                if x < 0
                else contextlib.nullcontext()
            ):
                step(x)
    js.sync()
    assert (store.peek(), seen) == (pushed(1, 1, 1), [1, 1, 1])


def test_looking_for_a_nan_in_a_backward_pass_repeats_nothing():
    store, marked = PythonStore(), jax.custom_vjp(lambda x: x)
    marked.defvjp(lambda x: (x, None), lambda _, g: (store.push(1), jnp.log(-g))[1:])
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="in log"):
        jax.grad(jax.jit(marked))(1.0)
    assert store.peek() == pushed(1)


def test_a_program_lowers_to_the_same_text_in_every_process():
    code = """
        class Pad: pass
        pad = [Pad() for _ in range({count})]
        import jaxsplice as js
        def f(x):
            jax.debug.print("{{}}", x)
            js.tap(lambda x: None, x)
            return jax.jit(lambda x: js.tap(print, x, through=x))(x) + 1
        for _ in range({count} % 3):
            jax.jit(lambda x: js.tap(lambda x: None, x))(1.0)
        import re
        print(re.sub(r"index = \\\\d+", "", jax.jit(f).lower(1.0).as_text()))
    """
    texts = {run_python(code.format(count=37 * n * n), prelude="import jax\n") for n in range(4)}
    assert len(texts) == 1
