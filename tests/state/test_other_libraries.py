"""Inside another library's construct, an ordered call runs once or is refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from resources import PythonStore, pushed

import jaxsplice as js
from jaxsplice import embedding


@pytest.mark.parametrize("hidden", [False, True], ids=["jaxpr", "function"])
def test_another_librarys_primitive_that_drops_effects_is_named(hidden, jit):
    store, primitive = PythonStore(), Primitive("forgetful")
    primitive.def_abstract_eval(lambda x, code: x)
    evaluate = lambda x, code: code(x) if hidden else jaxpr_as_fun(code)(x)[0]  # noqa: E731
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=False))

    def code(x):
        return x + store.peek()

    with pytest.raises(
        js.Error, match=r"PythonStore\.peek must run once.*does not pass on effects"
    ):
        jit(lambda x: primitive.bind(x, code=code if hidden else jax.make_jaxpr(code)(x)))(1)


def test_lineax_refuses_a_method_as_its_matvec():
    import lineax as lx

    store, b = PythonStore(), jnp.ones(3)
    matvec = lambda x: (2 + store.peek()) * x  # noqa: E731
    operator = lx.FunctionLinearOperator(matvec, b, lx.positive_semidefinite_tag)
    with pytest.raises(js.Error, match=r"PythonStore\.peek must run once.*'linear_solve'"):
        lx.linear_solve(operator, b, lx.CG(1e-6, 1e-6))


def test_equinoxs_noinline_refuses_a_tap_even_if_its_result_is_unused(jit):
    from equinox.internal import noinline

    seen = []
    f = noinline(lambda x: (js.tap(seen.append, x), 2 * x)[1])
    with pytest.raises(js.Error, match=r"tap\(append\) must run once.*the primitive 'noinline'"):
        jit(lambda x: (f(x), x)[1])(1.0)
    pure = js.host("(x: f32) -> f32")(lambda x: 2 * x)
    assert (jit(lambda x: noinline(lambda x: pure(x))(x))(1.0), seen) == (2, [])


def import_linen():
    """Linen works with versions of JAX that NNX does not."""
    return pytest.importorskip("flax.linen", exc_type=ImportError)


def linen_scan(call, **options):
    """A function that doubles its argument three times, and calls `call` with it before each."""
    linen = import_linen()

    class Layer(linen.Module):
        def __call__(self, x, _):
            call(lax.stop_gradient(x))
            return 2 * x, None

    return lambda x: linen.scan(Layer, length=3, **options)().apply({}, x, None)[0]


@pytest.mark.parametrize("inside", [lambda f: f, js.jit], ids=["bare", "in a jit"])
@pytest.mark.parametrize(
    "around", [lambda f: f, lambda f: js.jit(jax.grad(f))], ids=["eager", "jit of grad"]
)
def test_linens_scan_repeats_no_write_or_tap(around, inside):
    store, seen = PythonStore(), []
    push = inside(lambda x: store.push(jnp.int32(x)))
    tap = inside(lambda x: js.tap(seen.append, x))
    for call, name in (lambda _: push(5), r"PythonStore\.push"), (lambda _: tap(5), r"tap\(append"):
        with pytest.raises(js.Error, match=f"{name}.* has only constant arguments"):
            around(linen_scan(call))(1.0)
        assert around(linen_scan(call, check_constancy_invariants=False))(1.0) == 8
    assert around(linen_scan(lambda x: (push(x), tap(x + 0 * store.peek()))))(1.0) == 8
    assert (store.peek(), seen) == (pushed(5, 5, 5, 1, 2, 4), [5, 5, 5, 1, 2, 4])


def test_linens_scan_warns_of_a_write_whose_result_its_trial_may_need(jit):
    @js.resource
    class Counter:
        count = 0

        @js.method("(step: f32) -> i32")
        def next(self, step):
            self.count += 1
            return self.count

    counter = Counter()
    jit(linen_scan(counter.next))(1.0)
    assert counter.unwrap().count == 3
    with pytest.warns(RuntimeWarning, match=r"Counter\.next has only constant arguments"):
        assert jit(linen_scan(lambda _: counter.next(0.0)))(1.0) == 8


def test_a_shared_parameters_initializer_may_tap_in_linens_scan():
    linen, seen = import_linen(), []

    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return x * self.param("w", lambda _: (js.tap(seen.append, 2), 2.0)[1]), None

    model = linen.scan(Layer, variable_broadcast="params", split_rngs={"params": False}, length=3)()
    with pytest.warns(RuntimeWarning, match=r"tap\(append\) has only constant.*may run"):
        params = model.init(jax.random.key(0), 1.0, None)
    assert (model.apply(params, 1.0, None)[0], seen) == (8, [2])


def test_a_while_loop_writes_once_a_step_in_linens_scan():
    store = PythonStore()

    def push_twice(x):
        lax.while_loop(lambda i: i < 2, lambda i: (store.push(jnp.int32(x)), i + 1)[1], 0)

    assert linen_scan(push_twice)(1.0) == 8
    with pytest.raises(js.Error, match=r"Store\.push: a while_loop.*check_constancy_invariants"):
        linen_scan(js.jit(push_twice))(1.0)
    assert linen_scan(js.jit(push_twice), check_constancy_invariants=False)(1.0) == 8
    assert store.peek() == pushed(*[1, 1, 2, 2, 4, 4] * 2)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_table_embeds_the_same_ids_in_each_step_of_linens_scan():
    table, keys = embedding.Table(2, optimizer=embedding.SGD(1.0), key_dtype="int32"), jnp.arange(2)
    linen = import_linen()

    class Layer(linen.Module):
        def __call__(self, total, w):
            return total + (table.embed(keys, w) @ w).sum(), None

    before = table.lookup(keys)
    js.jit(jax.grad(lambda ws: linen.scan(Layer)().apply({}, 0.0, ws)[0]))(jnp.ones((3, 2)))
    table.step()
    np.testing.assert_allclose(before - table.lookup(keys), np.full((2, 2), 3), rtol=1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_table_trains_inside_linens_scan():
    linen = import_linen()
    table = embedding.Table(2, optimizer=embedding.SGD(1.0), key_dtype="int32")

    class Cell(linen.Module):
        @linen.compact
        def __call__(self, total, ids):
            w = self.param("w", lambda _: jnp.array([1.0, 2.0]))
            return total + (table.embed(ids, w) @ w).sum(), None

    model = linen.scan(Cell, variable_broadcast="params", split_rngs={"params": False})()
    ids, keys = jnp.array([[0, 1], [1, 2], [1, 1]]), jnp.arange(3)
    params, before = model.init(jax.random.key(0), 0.0, ids), table.lookup(keys)
    js.jit(jax.grad(lambda params: model.apply(params, 0.0, ids)[0]))(params)
    table.step()
    np.testing.assert_allclose(before - table.lookup(keys), [[1, 2], [4, 8], [1, 2]], rtol=1e-6)
