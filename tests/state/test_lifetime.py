"""An object lives exactly as long as something can reach it."""

import functools
import gc
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from resources import PythonStore, library, pushed
from support import FAILURE, HEAVY, run_python

import jaxsplice as js
from jaxsplice._check import memory
from jaxsplice._resources import reachability


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Collections and sweeps walk the heap, most of which is what JAX kept of earlier tests."""
    jax.clear_caches()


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


def test_a_lowered_program_keeps_what_it_closed_over(alive, jit):
    def lowered():
        called, returned = library().Store(), library().Store()
        return jit(lambda x: (called.push(x), called.peek())[1]).lower(0), jit(
            lambda: returned
        ).lower()

    calls, returns = lowered()
    jax.clear_caches()
    assert alive() == 2
    assert calls.compile()(3) == pushed(3)
    assert returns.compile()().peek() == pushed()
    del calls, returns
    jax.clear_caches()
    assert alive() == 0


def test_dropping_an_object_with_work_queued_by_another_thread(alive):
    late = jax.jit(lambda x: jnp.int32(jnp.linalg.matrix_power(x, 2**12)[0, 0]))
    work = js.jit(lambda store, x: (store.slow_push(x), store.slow_push(x), store.peek())[2])
    results = []
    thread = threading.Thread(
        target=lambda: results.append(work(library().Store(), late(jnp.eye(HEAVY))))
    )
    thread.start()
    thread.join()
    assert alive() == 0
    assert results[0] == pushed(1, 1)


def test_a_handle_that_another_thread_keeps_donating_survives_sweeps(jit, request):
    # Otherwise the other thread waits milliseconds for the GIL, several times in each step.
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    step = jit(lambda store: (store.push(1), store)[1], donate_argnums=0)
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


def over_devices(leaf):
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    return jax.device_put(leaf, jax.NamedSharding(mesh, jax.P("x")))


def as_lowered(leaf):
    return jax.jit(lambda: jnp.asarray(leaf)).lower()


def as_constant(leaf):
    return as_lowered(leaf).compile()


def as_stacked_constant(leaf):
    stack = np.stack([leaf] * 3)
    return jax.jit(lambda i: jnp.asarray(stack)[i]).lower(0).compile()


def as_residual(leaf):
    marked = jax.custom_vjp(lambda x: x)
    marked.defvjp(lambda x: (x, jnp.array(leaf)), lambda _, g: (g,))
    return jax.device_get(jax.tree.leaves(jax.vjp(marked, 1.0)[1]))


# How to hide a handle's leaf, and how to get it back.
HIDINGS = {
    "sharded": (over_devices, lambda kept: kept),
    "a long stack": (
        lambda leaf: jnp.zeros((70_000, 4), "uint32").at[-1].set(leaf),
        lambda k: k[-1],
    ),
    "the last axis": (lambda leaf: jnp.stack([leaf] * 3, axis=-1), lambda kept: kept[:, 1]),
    "joined": (lambda leaf: jnp.concatenate([0 * leaf, leaf]), lambda kept: kept[4:]),
    "joined to one word": (lambda leaf: jnp.append(leaf, jnp.uint32(3)), lambda kept: kept[:4]),
    "repeated without end": (
        lambda leaf: np.broadcast_to(np.array(leaf), (2**40, 4)),
        lambda kept: kept[0].copy(),
    ),
    "NumPy": (np.array, lambda kept: kept),
    "a stack in NumPy": (lambda leaf: {"all": np.stack([leaf] * 2)}, lambda kept: kept["all"][1]),
    "a residual in NumPy": (as_residual, lambda kept: kept[0]),
    "a constant": (as_constant, lambda kept: kept()),
    "a program that is not compiled": (as_lowered, lambda kept: kept.compile()()),
    "a stacked constant": (as_stacked_constant, lambda kept: kept(1)),
}


@pytest.mark.parametrize("hiding", HIDINGS)
def test_a_copy_of_the_leaf_keeps_the_object(alive, hiding):
    hide, find = HIDINGS[hiding]
    store = library().Store()
    store.push(5)
    (leaf,), tree = jax.tree.flatten(store)
    kept = hide(leaf)
    del store, leaf
    jax.clear_caches()
    assert alive() == 1
    assert tree.unflatten([find(kept)]).peek() == pushed(5)
    del kept
    jax.clear_caches()
    assert alive() == 0


def test_a_donated_array_does_not_stop_collection(alive):
    step, done = jax.jit(lambda x: x, donate_argnums=0), threading.Event()
    stale = jax.tree.map(jnp.array, library().Store()), jnp.zeros(4, "uint32")
    current = step(stale)
    idle = threading.Thread(target=done.wait)
    idle.start()
    try:
        for _ in range(5):
            step(library().Store())
        assert alive() == 1
        assert current[0].peek() == 0
    finally:
        done.set()
        idle.join()


@pytest.mark.parametrize("end", ["close", "drop"])
def test_work_queued_by_a_thread_that_has_ended_comes_first(end, jit):
    log = []

    @js.resource
    class Slow:
        @js.method("(x: f32)")
        def write(self, x):
            time.sleep(0.2)
            log.append("write")

        def close(self):
            log.append("close")

    # XLA runs a cheap program on the caller's thread. A matrix product sends it to one of its own.
    work = jit(lambda slow, m: slow.write((m @ m)[0, 0]))
    # A program may hold a NumPy leaf itself, and then nothing would be waited for or freed.
    slow = jax.tree.map(lambda leaf: jnp.asarray(leaf.tolist(), leaf.dtype), Slow())
    thread = threading.Thread(target=work, args=(slow, jnp.eye(HEAVY)))
    thread.start()
    thread.join()
    if end == "close":
        slow.close()
    del slow, thread
    gc.collect()
    js.sync()
    assert log == ["write", "close"]


def test_a_sweep_holds_no_view_of_a_running_host_function(monkeypatch):
    inside, looked = threading.Event(), threading.Event()

    @js.host("(x: f32[n, n]) -> f32")
    def trace(x):
        row = x[0]
        inside.set()
        looked.wait(20)
        return np.trace(x) * row[0]

    def look(own=reachability._look, **options):
        found = own(**options)
        looked.set()
        result.block_until_ready()  # The function returns while the sweep holds what it found.
        return found

    monkeypatch.setattr(reachability, "_look", look)
    jax.tree.leaves(library().Store())
    result = jax.jit(lambda m: trace(m @ m))(jnp.eye(HEAVY))
    inside.wait(20)
    js.sync()
    assert looked.is_set() and result == HEAVY


def test_a_handle_in_use_is_found_without_walking_the_heap(alive, monkeypatch):
    step = js.jit(lambda store: (store.push(1), store)[1])
    store = step(step(library().Store()))
    assert alive() == 1
    monkeypatch.delattr(reachability, "_look")
    js.sync()
    assert store.peek() == pushed(1, 1)


def test_a_sweep_sees_frozen_objects_and_reads_no_memory_that_is_gone():
    printed = run_python("""
        import gc, mmap
        from resources import PythonStore
        memory = mmap.mmap(-1, 1 << 20)
        stale = np.ndarray(1 << 18, np.uint32, memory)
        memory.close()  # As SharedMemory.close does, under the arrays that were made from it.
        early = jax.tree.map(lambda *ids: np.stack(ids), PythonStore(1), PythonStore(1))
        gc.freeze()
        late = jax.tree.map(lambda *ids: np.stack(ids), PythonStore(2), PythonStore(2))
        late, tree = jax.tree.flatten(late)
        leaf = late.pop()
        jax.tree.leaves(PythonStore())
        js.sync()
        print(jax.tree.map(lambda ids: ids[1], early).peek(), tree.unflatten([leaf[1]]).peek())
    """)
    assert printed.split() == ["0", "0"]


@pytest.mark.parametrize("use", ["close", "unwrap"])
def test_a_stack_of_handles_does_not_pass_for_its_first(use):
    first = PythonStore()
    stack = jax.tree.map(lambda *ids: jnp.stack(ids), first, PythonStore())
    with pytest.raises(js.Error, match=rf"PythonStore\.{use}: the handle was batched"):
        getattr(stack, use)()
    assert first.peek() == 0


def test_reading_an_array_that_another_thread_is_donating_does_not_crash():
    printed = run_python("""
        import sys, threading
        from resources import PythonStore
        sys.setswitchinterval(1e-5)
        step = jax.jit(lambda store: (store.push(1), store)[1], donate_argnums=0)
        def train():
            store = PythonStore()
            for _ in range(150):
                store = step(store)
            print(store.peek())
        thread = threading.Thread(target=train)
        thread.start()
        while thread.is_alive():
            js.sync()
    """)
    assert int(printed) == pushed(*[1] * 150)


def test_a_close_at_exit_may_write_to_an_older_object_and_sets_the_status_if_it_fails():
    code = """
        @js.resource
        class Log:
            lines = 0
            def __init__(self, parent): self.parent = parent
            @js.method("(x: f32)")
            def write(self, x): self.lines += 1
            def close(self):
                if self.parent is None:
                    raise OSError(f"no room for {self.lines} line")
                js.jit(lambda m: self.parent.write((m @ m @ m)[0, 0]))(jnp.eye(9 * HEAVY // 2))
        class Owner:
            def __del__(self): self.log.close()
        owner = Owner()
        owner.log = Log(Log(None))
    """
    with pytest.raises(AssertionError, match=r"(?s)^exit 1.*no room for 1 line") as caught:
        run_python(code)
    assert "Exception ignored" not in str(caught.value)


def test_an_audit_hook_cannot_run_during_a_walk_of_the_heap():
    printed = run_python("""
        import sys
        from jaxsplice import _runtime
        events = []
        sys.addaudithook(lambda event, _: events.append(event))
        _runtime.find_instances((np.ndarray,))
        print(events[-1])
    """)
    assert printed == "gc.get_objects\n"


def test_a_check_keeps_an_object_that_only_it_was_given(monkeypatch):
    @js.resource
    class Scale:
        @js.method("(x: f32) -> f32", const=True)
        def apply(self, x):
            return 3 * x

    problems = memory.problems
    monkeypatch.setattr(memory, "problems", lambda subject: (js.sync(), problems(subject))[1])
    js.check(Scale().apply, 1.0)
