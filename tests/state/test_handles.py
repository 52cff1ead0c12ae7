"""A handle is a pytree, and its object lives exactly as long as something can reach it."""

import copy
import gc
import pickle
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from resources import PythonStore, library, pushed
from support import FAILURE, run_python

import jaxsplice as js


def test_argument_closure_carry_result_and_donation(Store, jit):
    store = Store()

    def step(state, again):
        store.push(1)
        again.push(2)
        carried, _ = lax.scan(lambda s, x: (s, s.push(x)), state["store"], jnp.array([3, 4]))
        return {"store": carried, "w": state["w"] + 1}

    step, state = jit(step, donate_argnums=0), {"store": store, "w": jnp.zeros(3)}
    for _ in range(3):
        state = step(state, store)
    assert store.peek() == state["store"].peek() == pushed(*[1, 2, 3, 4] * 3)


def test_a_second_instance_compiles_nothing(Store, jit):
    events = []

    def listen(name, *args, **kwargs):
        events.append(name)

    def use(store, x):
        store.push(x)
        step(store, x)
        return store.peek()

    step, x = jit(lambda store, x: store.push(x)), jnp.int32(1)
    use(Store(), x)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert use(Store(), x) == pushed(1, 1)
        assert not events
        step(Store(dim=5), x)
        assert events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_field_of_an_equinox_model():
    class Model(eqx.Module):
        w: jax.Array
        store: PythonStore

    @eqx.filter_jit
    def step(model):
        grads = eqx.filter_grad(lambda m: (m.store.lookup(1, m.w) + m.w).sum())(model)
        return eqx.apply_updates(model, grads)

    model = step(step(Model(jnp.float32(0), PythonStore())))
    assert model.w == 4
    np.testing.assert_allclose(model.store.unwrap().rows[1], -0.2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Flax's own, on importing it.
def test_a_field_of_a_flax_model():
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.float32(0))
            self.store = nnx.data(PythonStore())

    @nnx.jit
    def step(model):
        grads = nnx.grad(lambda m: (m.store.lookup(1, m.w[...]) + m.w[...]).sum())(model)
        model.w[...] += grads.w[...]

    model = Model()
    for _ in range(2):
        step(model)
        gc.collect()
        js.sync()
    assert model.w[...] == 4
    np.testing.assert_allclose(model.store.unwrap().rows[1], -0.2)


@pytest.fixture
def alive():
    """How many more C++ objects there are than at the start, once the unreachable are freed."""

    def count():
        for _ in range(2):
            gc.collect()
            js.sync()
        made, freed = library().counts(0)
        return int(made - freed)

    start = count()
    return lambda: count() - start


def test_rebinding_keeps_the_object(alive, jit):
    step = jit(lambda store: (store.push(1), store)[1], donate_argnums=0)
    store = library().Store()
    for _ in range(3):
        store = step(store)
        assert alive() == 1
    leaves, tree = jax.tree.flatten(store)
    del store
    assert alive() == 1
    store = jax.device_get(tree.unflatten(leaves))
    del leaves
    assert alive() == 1
    assert store.peek() == pushed(1, 1, 1)
    del store
    assert alive() == 0


def test_a_compiled_program_keeps_what_it_closed_over(alive, jit):
    def compiled():
        first, second = library().Store(), library().Store()
        bump = jax.jit(lambda store, x: (store.push(x), store.peek())[1])
        return jit(lambda x: bump(first, x) + bump(second, x)).lower(0).compile()

    program = compiled()
    assert alive() == 2
    assert program(3) == 2 * pushed(3)
    del program
    assert alive() == 0


def test_dropping_an_object_with_work_queued_by_another_thread(alive):
    late = jax.jit(lambda x: jnp.int32(jnp.linalg.matrix_power(x, 2**12)[0, 0]))
    work = js.jit(lambda store, x: (store.slow_push(x), store.slow_push(x), store.peek())[2])
    results = []
    thread = threading.Thread(
        target=lambda: results.append(work(library().Store(), late(jnp.eye(200))))
    )
    thread.start()
    thread.join()
    assert alive() == 0
    assert results[0] == pushed(1, 1)


def test_a_handle_that_another_thread_keeps_donating_survives_sweeps():
    step = js.jit(lambda store: (store.push(1), store)[1], donate_argnums=0)
    results = []

    def train():
        store = library().Store()
        for _ in range(500):
            store = step(store)
        results.append(store.peek())

    thread = threading.Thread(target=train)
    thread.start()
    while thread.is_alive():
        js.sync()
    assert results == [pushed(*[1] * 500)]


def test_ten_thousand_objects_need_no_call_to_be_freed(alive):
    lib, most = library(), 0
    for i in range(10_000):
        lib.Store().push(1)
        if i % 1000 == 0:
            made, freed = lib.counts(0)
            most = max(most, made - freed)
    assert most < 200
    assert alive() == 0


def test_close_is_in_order_once_and_final(alive):
    with library().Store() as store:
        store.slow_push(1)
        result, returned = store.peek(), jax.jit(lambda s: s)(store)
    store.close()
    assert (result, alive()) == (pushed(1), 0)
    with pytest.raises(js.Error, match=r"Store\.peek: the object is closed"):
        store.peek()
    with pytest.raises(FAILURE, match=r"Store\.push: .*closed"):
        returned.push(1)
        js.sync()


def test_a_python_close_runs_once_when_freed_or_at_exit():
    printed = run_python("""
        import gc, time
        @js.resource
        class Log:
            def __init__(self, name): self.name, self.lines = name, 0
            @js.method("(x: f32)")
            def write(self, x): time.sleep(0.05); self.lines += 1
            def close(self): print(self.name, self.lines)
        closed, dropped, left = logs = [Log(name) for name in ("closed", "dropped", "left")]
        with jax.set_mesh(jax.make_mesh((1,), ("x",))):
            closed.write(1.0); closed.close(); closed.close()
        dropped.write(1.0); del dropped, logs; gc.collect(); js.sync()
        left.write(jnp.ones((500, 500)).dot(jnp.ones((500, 3)))[0])
    """)
    assert printed.split() == ["closed", "1", "dropped", "1", "left", "3"]


def test_copies_are_refused_and_altered_handles_fail(Store):
    store = Store()
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(js.Error, match="cannot be pickled or deep-copied"):
            duplicate({"store": store})
    with pytest.raises(js.Error, match="batched or altered"):
        jax.tree.map(lambda leaf: leaf * 0.5, store).peek()
    stranger = jax.tree.structure(Store(dim=3)).unflatten(jax.tree.leaves(store))
    for handle, message in [
        (jax.tree.map(lambda x: x + 1, store), "no live object"),
        (stranger, "other sizes"),
    ]:
        with pytest.raises(FAILURE, match=message):
            handle.push(1)
            js.sync()
    assert store.peek() == 0


def test_constructors():
    Store = library().Store
    assert Store(3).dim == 3
    with pytest.raises(js.Error, match="Store: std::length_error: too wide"):
        Store(dim=2000)
    with pytest.raises(js.SignatureError, match="'dim' must be a Python int"):
        Store(dim=2.0)
    with pytest.raises(js.Error, match="construct it outside"):
        jax.jit(lambda: Store())()
    with pytest.raises(js.SignatureError, match="'rows' has dim=3, but the object has dim=2"):
        Store().add(0, jnp.ones(3))
    with pytest.raises(js.SignatureError, match="first argument must be an instance"):
        Store.peek(PythonStore())


def test_declaring_mistakes():
    def declare(name, signature):
        return js.resource(type("Bad", (), {name: js.method(signature)(lambda self: 0)}))

    for name in ("close", "unwrap", "adopt", "per_device"):
        with pytest.raises(js.SignatureError, match="built into every resource"):
            declare(name, "()")
    with pytest.raises(js.SignatureError, match=r"set self\.n to an int"):
        declare("read", "() -> f32[n]")()
    with pytest.raises(js.Error, match="cannot inherit"):
        type("Child", (PythonStore,), {})
