"""Taps that the program does not wait for, and taps of cotangents."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import HEAVY, run_python

import jaxsplice as js
from jaxsplice._order import background, queue


def counting(fn, steps, jit=jax.jit, size=()):
    def step(x, i):
        js.tap(fn, jnp.full(size, i), wait=False)
        return x + 1, None

    return jit(lambda: lax.scan(step, 0, jnp.arange(steps, dtype=jnp.int32))[0])


@pytest.mark.parametrize("finish", [js.sync, jax.effects_barrier])
def test_the_program_goes_on_and_the_taps_keep_their_order(jit, finish):
    seen, may_run = [], threading.Event()

    def slow(i):
        assert may_run.wait(60)
        seen.append(int(i))

    assert counting(slow, 10, jit)() == 10
    js.tap(slow, jnp.int32(10), wait=False)
    assert not seen
    may_run.set()
    finish()
    assert seen == list(range(11))


@pytest.mark.parametrize(("limit", "value"), [("MOST_TAPS", 3), ("MOST_BYTES", 3 * 40)])
def test_a_full_queue_slows_the_program_and_drops_nothing(limit, value, monkeypatch):
    monkeypatch.setattr(background, limit, value)
    seen, fired, ahead = [], [], []

    def slow(i):
        threading.Event().wait(0.002)
        ahead.append(len(fired) - len(seen))
        seen.append(int(i[0]))

    def step(_, i):
        js.tap(slow, jnp.full(10, i), wait=False)
        js.tap(fired.append, i)
        return None, None

    jax.jit(lambda: lax.scan(step, None, jnp.arange(30, dtype=jnp.int32)))()
    js.sync()
    assert seen == list(range(30))
    assert max(ahead) <= 3


def test_sync_reports_a_failure_once_and_later_taps_still_run():
    seen = []

    def picky(i):
        seen.append(int(i))
        if i % 2:
            raise KeyError(int(i))

    assert counting(picky, 40)() == 40
    with pytest.raises(js.Error, match=r"tap\(picky\): KeyError: 1") as caught:
        js.sync()
    assert caught.value.__cause__.args == (1,)
    assert "12 more taps failed" in caught.value.__notes__[0]
    js.sync()
    assert seen == list(range(40))


def refuse(_):
    raise KeyError("refused")


STARTS = {
    "jax.jit": counting(refuse, 1),
    "js.jit": counting(refuse, 1, js.jit),
    "eager": lambda: js.tap(refuse, jnp.ones(1), wait=False),
    "in a tap": counting(lambda i: js.tap(refuse, i, wait=False), 1),
}


@pytest.mark.parametrize("kind", STARTS)
def test_a_failure_waits_for_its_own_thread_until_that_has_ended(kind):
    def start():
        jax.block_until_ready(STARTS[kind]())

    with ThreadPoolExecutor(1) as pool:
        pool.submit(start).result()
        js.sync()
        with pytest.raises(js.Error, match="refused"):
            pool.submit(js.sync).result()
        start()
        pool.submit(js.sync).result()
        with pytest.raises(js.Error, match="refused"):
            js.sync()
        pool.submit(start).result()
    with pytest.raises(js.Error, match="refused"):
        js.sync()


@pytest.mark.parametrize("kind", STARTS)
def test_a_failure_from_within_a_pure_op_is_raised(kind):
    @js.host("(x: f32[...]) -> f32[...]", calls_jax=True)
    def tapping(x):
        jax.block_until_ready(STARTS[kind]())
        return x

    jax.jit(lambda x: tapping(x @ x))(jnp.ones((HEAVY, HEAVY))).block_until_ready()
    with pytest.raises(js.Error, match="refused"):
        js.sync()


@pytest.mark.cpu_only("on a GPU one program would wait for the other")
def test_a_failure_from_a_pure_op_is_not_kept_for_a_thread_that_is_busy():
    started, release = threading.Event(), threading.Event()

    @js.host("(x: f32[...]) -> f32[...]")
    def tapping(x):
        js.tap(refuse, 1, wait=False)
        return x

    hold = jax.jit(lambda: js.tap(lambda: started.set() or release.wait(20)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (hold(), queue.finish()))
        assert started.wait(20)
        jax.jit(lambda x: tapping(x @ x))(jnp.ones((HEAVY, HEAVY))).block_until_ready()
        release.set()
        with pytest.raises(js.Error, match="refused"):
            js.sync()


def test_a_tap_that_renames_its_thread_loses_no_failure():
    @jax.jit
    def program(x):
        js.tap(lambda _: setattr(threading.current_thread(), "name", "logger"), x @ x)
        js.tap(refuse, x @ x, wait=False)

    program(jnp.ones((HEAVY, HEAVY)))
    with pytest.raises(js.Error, match="refused"):
        js.sync()


def test_a_thread_that_runs_no_ordered_program_takes_no_failure():
    slow = jax.jit(lambda x: js.tap(refuse, x @ x, wait=False))
    with ThreadPoolExecutor(1) as pool:

        def traced(x):
            pool.submit(lambda: (slow(jnp.ones((HEAVY, HEAVY))), queue.finish())).result()
            return x

        js.jit(traced)(1.0)
        js.sync()
        with pytest.raises(js.Error, match="refused"):
            pool.submit(js.sync).result()


def test_few_failures_of_threads_that_have_ended_are_kept():
    for _ in range(30):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(STARTS["eager"]).result()
            background.wait()
    with pytest.raises(js.Error, match="refused") as caught:
        js.sync()
    first, *others = caught.value.__notes__
    assert first.startswith("21 more taps failed") and len(others) == 8


@pytest.mark.parametrize("inside", [jnp.sin, lambda _: js.sync()], ids=["jax", "sync"])
def test_what_could_wait_for_the_tap_itself_is_refused(inside):
    counting(inside, 1)()
    with pytest.raises(js.Error, match="inside a host function"):
        js.sync()


def test_queued_taps_run_at_exit():
    printed = run_python("""
        import time

        def slow(i):
            time.sleep(0.002)
            print(i)

        step = lambda x, i: (js.tap(slow, i, wait=False, through=x), None)
        jax.jit(lambda m: jax.lax.scan(step, m @ m, jnp.arange(300)))(jnp.eye(HEAVY))
    """)
    assert printed.split() == list(map(str, range(300)))


def test_queued_taps_can_use_pools_and_temporary_files_at_exit():
    printed = run_python("""
        import os, tempfile, time

        def save():
            from concurrent.futures import ThreadPoolExecutor

            time.sleep(0.3)
            with ThreadPoolExecutor(1) as pool:
                print(pool.submit(os.path.exists, folder.name).result())

        js.tap(save, wait=False)
        folder = tempfile.TemporaryDirectory()
    """)
    assert printed == "True\n"


WORKER = """
import threading, time
import jax, jaxsplice as js

def slowly(function):
    return lambda x: (time.sleep(0.3), function(int(x)))

def late():
    time.sleep(1)
    js.tap(slowly(lambda x: print(x, flush=True)), 2, wait=False)

def work(results):
    results.put(0)
    jax.jit(lambda x: js.tap(slowly(results.put), x, wait=False))(1)
    threading.Thread(target=late).start()
"""


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_queued_taps_run_when_a_worker_process_ends(method, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    code = f"""
        import multiprocessing, sys
        sys.path.insert(0, {str(tmp_path)!r})
        import worker

        context = multiprocessing.get_context({method!r})
        results = context.Queue()
        process = context.Process(target=worker.work, args=(results,))
        process.start()
        process.join()
        print(process.exitcode, results.get(timeout=5), results.get(timeout=5))
    """
    assert run_python(code, prelude="").split() == ["2", "0", "0", "1"]


@pytest.mark.cpu_only("a GPU program's taps are queued before the call returns its arrays")
def test_a_tap_that_reads_its_programs_result_does_not_hang_a_full_queue():
    printed = run_python("""
        import contextlib, io, threading, time
        from jaxsplice._order import background

        background._PATIENCE = 0.05

        def run():
            def read(i):
                started.wait()
                seen.append(int(i + np.asarray(result)[0, 0]))

            seen, started = [], threading.Event()
            step = lambda x, i: (js.tap(read, i, wait=False, through=x), None)
            result = jax.jit(lambda m: jax.lax.scan(step, m @ m, jnp.arange(600))[0])(jnp.eye(200))
            started.set()
            return seen

        seen = run()
        js.sync()
        assert seen == list(range(1, 601))

        background.MOST_BYTES = 1000  # Now the program cannot end, and the wait is explained.
        with contextlib.redirect_stderr(io.StringIO()) as said:
            run()
            while not said.getvalue():
                time.sleep(0.05)
        background.MOST_BYTES = 1 << 20
        js.sync()
        print(said.getvalue())
    """)
    assert "tap(read) has been waiting" in printed and "closing over it" in printed


def test_a_tap_may_queue_another(monkeypatch):
    monkeypatch.setattr(background, "MOST_TAPS", 2)
    seen = []

    def slow(i):
        threading.Event().wait(0.002)
        seen.append(int(i))

    counting(lambda i: js.tap(slow, i, wait=False), 20)()
    js.sync()
    assert seen == list(range(20))


X = np.array([0.5, 1.0], np.float32)


def watched(seen):
    return lambda x: jnp.sum(js.tap_grad(seen.append, jnp.sin(x)) ** 3)


def plain(x):
    return jnp.sum(jnp.sin(x) ** 3)


@pytest.mark.parametrize(
    ("transform", "fires"),
    [
        (lambda f: f, False),
        (jax.jacfwd, False),
        (lambda f: lambda x: jax.linearize(f, x)[1](x), False),
        (jax.grad, True),
        (lambda f: jax.jacfwd(jax.grad(f)), True),
        (lambda f: jax.grad(jax.jit(f)), True),
        (lambda f: jax.grad(jax.checkpoint(f)), True),
        (lambda f: jax.grad(lambda x: lax.cond(x[0] > 0, f, jnp.sum, x)), True),
        (lambda f: jax.grad(lambda x: jax.jvp(f, (x,), (x,))[0]), True),
        (lambda f: jax.vmap(jax.grad(f)), True),
        (lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()), True),
    ],
)
@pytest.mark.parametrize("how", [lambda f: f, js.jit], ids=["eager", "js.jit"])
def test_tap_grad_changes_nothing_and_fires_once(transform, fires, how):
    seen = []
    np.testing.assert_allclose(how(transform(watched(seen)))(X), transform(plain)(X), rtol=1e-5)
    js.sync()
    np.testing.assert_allclose(seen, [3 * np.sin(X) ** 2] * fires, rtol=1e-5)


@pytest.mark.parametrize("body", [lambda f: f, jax.checkpoint])
def test_tap_grad_fires_for_each_step_in_reverse(body, jit):
    states, constants = [], []

    def f(x, k):
        def step(c, _):
            return js.tap_grad(states.append, c) * js.tap_grad(constants.append, k), None

        return lax.scan(body(step), x, length=3)[0]

    assert jit(jax.grad(f, (0, 1)))(1.0, 2.0) == (8, 12)
    js.sync()
    assert (states, constants) == ([2, 4, 8], [4, 4, 4])


def test_tap_grad_of_a_pytree(jit):
    seen = []

    def f(x, fixed):
        tree = {"x": x, "fixed": fixed, "unused": 2 * x, "count": jnp.int32(2), "name": "n"}
        tree = js.tap_grad(seen.append, tree)
        assert tree["name"] == "n"
        return tree["x"] * tree["fixed"] * tree["count"]

    assert jit(jax.grad(f))(3.0, 5.0) == 10
    js.sync()
    assert seen == [{"x": 10, "fixed": 6, "unused": 0, "count": None, "name": None}]


@pytest.mark.several_devices
def test_tap_grad_sees_each_shard():
    seen, mesh = [], jax.sharding.Mesh(jax.devices()[:2], "x")

    def shard(x):
        return js.tap_grad(lambda both: seen.append(np.concatenate(both)), (x, 2 * x))[0] ** 2

    f = jax.shard_map(shard, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: f(x).sum()))(X), 2 * X)
    js.sync()
    assert sorted(map(list, seen)) == [[1, 0], [2, 0]]
