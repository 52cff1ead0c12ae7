"""A method on a GPU finds its object without waiting, and never finds another."""

import contextlib
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulator
from cuda_support import launchers
from support import FAILURE, plain_jit, run_python

import jaxsplice as js
from jaxsplice import _runtime
from jaxsplice._order import cuda

pytestmark = pytest.mark.skipif(not simulator.ACTIVE, reason="needs the simulated GPU")
each_jit = pytest.mark.parametrize("jit", [plain_jit, js.jit], ids=["jax.jit", "js.jit"])

ONE, ROWS = np.ones(1, np.float32), np.ones((100, 1), np.float32)


def new():
    return launchers().Sums(n=1)


def totals(*objects):
    return [each.get().item() for each in objects]


def plainly(sums):
    for _ in range(100):
        sums.add(ONE)


def in_scan(sums):
    jax.lax.scan(lambda _, x: (sums.add(x), None), None, ROWS)


def carried(sums):
    return jax.lax.scan(lambda own, x: (own.add(x) or own, None), sums, ROWS)[0]


def in_cond(sums):
    def step(i, _):
        jax.lax.cond(i % 2, sums.add, lambda x: jax.checkpoint(jax.jit(sums.add))(x), ONE)

    jax.lax.fori_loop(0, 100, step, None)


WAYS = {
    "eager": lambda f, sums: f(sums),
    "passed to jax.jit": lambda f, sums: plain_jit(f)(sums),
    "passed to js.jit": lambda f, sums: js.jit(f)(sums=sums),
    "closed over": lambda f, sums: js.jit(lambda: f(sums))(),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("calls", [plainly, in_scan, carried, in_cond])
def test_a_hundred_calls_make_no_wait(calls, way):
    with new() as sums:
        with simulator.counting() as made:
            WAYS[way](calls, sums)
            js.sync()
        assert simulator.waits(made) == 0
        assert totals(sums) == [100]


@each_jit
@pytest.mark.parametrize("calls", [plainly, carried, in_cond])
def test_a_handle_in_a_donated_state_is_read_once_in_each_program(calls, jit):
    step = jit(lambda sums: calls(sums) or sums, donate_argnums=0)
    with new() as a, new() as b:
        states = [jax.device_put(a), jax.device_put(b)]
        with simulator.counting() as made:
            for i in (0, 1, 0):
                states[i] = step(states[i])
            js.sync()
        assert (simulator.waits(made), totals(a, b)) == (3, [200, 100])


@each_jit
def test_programs_with_the_same_text_do_not_share_what_they_have_read(jit):
    with new() as a, new() as b:
        for sums in (a, b):
            jit(lambda sums: sums.add(ONE) or sums.add(ONE))(jax.device_put(sums))
        assert totals(a, b) == [2, 2]


@each_jit
def test_other_arguments_may_be_donated(jit):
    step = jit(lambda x, sums: sums.add(x) or x + 1, donate_argnums=0)
    with new() as sums:
        with simulator.counting() as made:
            step(step(jnp.ones(1), sums), sums).block_until_ready()
        assert (simulator.waits(made), totals(sums)) == (0, [3])


def test_a_rule_finds_the_object_too():
    with new() as sums:

        @jax.custom_vjp
        def watched(sums, x):
            return x

        watched.defvjp(lambda sums, x: (x, sums), lambda sums, g: (sums.add(g), g))
        step = js.jit(jax.grad(lambda x: 3 * watched(sums, x).sum()))
        with simulator.counting() as made:
            step(ONE).block_until_ready()
        assert (simulator.waits(made), totals(sums)) == (0, [3])


@each_jit
def test_a_call_does_not_wait_for_the_one_before(jit):
    add, x = jit(lambda sums, x: sums.add(x)), jnp.ones(1)
    with new() as sums:
        add(sums, x)
        js.sync()
        with simulator.logging() as log, simulator.delayed(100_000, least=100_000):
            add(sums, x), add(sums, x), add(sums, x)
        assert sum("Launch" in line for line in log) >= 3
        assert log.count("run") < 2
        assert totals(sums) == [4]


@pytest.mark.parametrize("dispatch", ["0", "1"])
def test_a_program_whose_argument_is_late_keeps_its_turn(dispatch):
    code = """
        import simulator
        from cuda.cuda_support import launchers

        sums, seen = launchers().Sums(n=1), []
        add = js.jit(lambda sums, x: sums.add(x[:1]))
        with simulator.delayed(2000):
            for _ in range(10):
                add(sums, jax.device_put(np.ones(1 << 20, np.float32), jax.devices()[0]))
                seen.append(sums.get())
        print(*(int(each[0]) for each in seen))
    """
    printed = run_python(code, env={"PJRT_GPU_ENABLE_ASYNC_DISPATCH": dispatch})
    assert printed.split() == [str(each) for each in range(1, 11)]


def swapping(a, b):
    """Each turn adds its number to the first, and then the two change places."""

    def turn(pair, x):
        pair[0].add(x)
        return pair[::-1], None

    return jax.lax.scan(turn, (a, b), jnp.float32([[1], [2], [4]]))[0]


def stacked(a, b):
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), a, b, a)
    jax.lax.scan(lambda _, x: (x[0].add(x[1]), None), None, (stack, jnp.float32([[1], [2], [4]])))
    return b, a


def chosen(a, b):
    def turn(i, _):
        jax.lax.cond(i == 1, lambda: b, lambda: a).add(ONE * 2**i)

    jax.lax.fori_loop(0, 3, turn, None)
    return b, a


def through_one_function(a, b):
    add = plain_jit(lambda sums, x: sums.add(x))
    add(a, ONE), add(b, 2 * ONE), add(a, 4 * ONE)
    return b, a


@pytest.mark.parametrize("way", ["closed over", "passed", "donated", "donated by name"])
@pytest.mark.parametrize("mixing", [swapping, stacked, chosen, through_one_function])
def test_handles_that_change_places_reach_their_own_objects(mixing, way):
    with new() as a, new() as b:
        totals(a, b)  # Now the runtime knows an address for each.
        run = {
            "closed over": lambda *_: js.jit(lambda: mixing(a, b))(),
            "passed": js.jit(mixing),
            "donated": plain_jit(mixing, donate_argnums=(0, 1)),
            "donated by name": js.jit(mixing, donate_argnames=("a", "b")),
        }[way]
        first, second = run(a, b)
        assert totals(a, b) == totals(second, first) == [5, 2]
        run(first, second)
        assert totals(a, b) == ([10, 4] if way == "closed over" else [7, 7])


@each_jit
def test_a_handle_may_be_donated_to_a_program_that_does_not_call_it(jit):
    with new() as a, new() as b:
        a.add(ONE)
        overwritten = jit(lambda a, b: b, donate_argnums=0, keep_unused=True)(a, b)
        both = jit(lambda a, b: a.add(ONE) or b, donate_argnums=1)(a, overwritten)
        assert totals(a, both) == [2, 0]


def test_without_jit_a_function_sees_the_users_own_handle():
    with new() as sums, jax.disable_jit():
        assert js.jit(lambda sums: sums.add(ONE) or sums)(sums) is sums


def test_no_use_of_live_arrays_can_mislead_a_call():
    printed = run_python("""
        from cuda.cuda_support import launchers

        one = np.ones(1, np.float32)
        a, b = launchers().Sums(n=1), launchers().Sums(n=1)
        a.add(one)
        try:
            ours = next(x for x in jax.live_arrays() if x.shape == (4,))
            jax.jit(lambda _, b: b, donate_argnums=0, keep_unused=True)(ours, b)
        except Exception as error:
            print("external reference" in str(error))

        for jit in (jax.jit, js.jit):
            add = jit(lambda sums: sums.add(one) or sums, donate_argnums=0)
            a.add(one)
            js.sync()
            address = next(x for x in jax.live_arrays() if x.shape == (4,)).unsafe_buffer_pointer()
            for array in jax.live_arrays():
                type(array).delete(array)  # Our arrays ignore their own.
            copies = [jax.device_put(b) for _ in range(20)]
            print(address in [x.unsafe_buffer_pointer() for x in jax.tree.leaves(copies)])
            while copies:
                add(copies.pop())
            js.sync()
        print(a.get(), b.get())
    """)
    assert printed.split() == ["True", "True", "True", "[3.]", "[40.]"]


def add_through_copies(sums):
    """Adds 20, through enough copies of the handle that one gets any memory that was just freed."""
    for copy in [jax.device_put(sums) for _ in range(20)]:
        copy.add(ONE)


def test_ctrl_c_in_the_first_call_cannot_mislead_a_later_one(monkeypatch):
    remember = _runtime.remember_cuda_handle

    def interrupted(*args):
        remember(*args)
        raise KeyboardInterrupt

    with new() as a, new() as b:
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(_runtime, "remember_cuda_handle", interrupted)
            a.add(ONE)
        gc.collect()
        add_through_copies(b)
        assert totals(a, b) == [0, 20]


@pytest.mark.parametrize("reach", [lambda x: x, jax.device_put], ids=["itself", "an alias"])
def test_live_arrays_may_be_deleted_while_a_call_is_starting(monkeypatch, reach):
    with new() as a, new() as b:
        before = {id(x): x for x in jax.live_arrays()}
        a.add(ONE)
        js.sync()
        with monkeypatch.context() as patch:
            patch.setattr(cuda, "before_program", lambda: None)  # The call is past that.
            for array in [reach(x) for x in jax.live_arrays() if id(x) not in before]:
                if array.shape == (4,):
                    array.delete()
            add_through_copies(b)
        assert totals(a, b) == [1, 20]


def churn(seed):
    """Makes, copies, calls and closes objects, so that XLA reuses addresses for other handles."""
    rng, expected = random.Random(seed), {}
    copy = js.jit(lambda sums: sums)
    for _ in range(120):
        if len(expected) < 3:
            expected[new()] = 0
        sums = rng.choice(list(expected))
        rng.choice([lambda s: s, copy, jax.device_put])(sums).add(ONE)
        expected[sums] += 1
        if rng.random() < 0.25:
            assert totals(sums) == [expected.pop(sums)]
            sums.close()
    assert totals(*expected) == list(expected.values())
    for sums in expected:
        sums.close()


def test_addresses_are_reused_on_several_threads():
    with ThreadPoolExecutor(3) as pool, simulator.delayed(100):
        list(pool.map(churn, range(3)))


@pytest.mark.parametrize("way", ["closed over", "passed", "copied"])
def test_a_closed_object_is_an_error_and_not_its_successor(way):
    old = new()
    leaves, structure = jax.tree.flatten(jax.device_put(old) if way == "copied" else old)
    passed = js.jit(lambda leaves: structure.unflatten(leaves).add(ONE))
    add = js.jit(lambda _: old.add(ONE)) if way == "closed over" else passed
    add(leaves)
    old.close()
    with new() as successor:
        successor.add(ONE)
        with pytest.raises(FAILURE, match=r"Sums\.add: the handle names no live object"):
            add(leaves)
            js.sync()
        assert totals(successor) == [1]


def test_our_own_copy_of_a_handle_does_not_keep_its_object():
    gc.collect()
    js.sync()
    sums = new()
    js.jit(lambda sums: sums.add(ONE))(sums)
    plain_jit(lambda sums: sums.add(ONE))(sums)
    del sums
    with simulator.counting() as made:
        gc.collect()
        js.sync()
    assert made["cudaFree"] == 1


@each_jit
def test_a_failure_stops_the_calls_after_it_and_is_raised_once(jit):
    @jit
    def step(sums):
        sums.add(ONE)
        sums.add(launchers().launch_with(sums.get(), threads=-1))
        sums.add(ONE)

    with new() as sums:
        for expected in (1, 2):
            with pytest.raises(FAILURE, match="threads is negative"):
                step(sums)
                js.sync()
            js.sync()
            assert totals(sums) == [expected]


@pytest.mark.several_devices
def test_each_gpu_knows_its_own_objects():
    first, second = jax.devices()[:2]
    with contextlib.ExitStack() as stack:
        near = stack.enter_context(new())
        with jax.default_device(second):
            far = stack.enter_context(new())
        with simulator.counting() as made:
            near.add(jax.device_put(ONE, first))
            far.add(jax.device_put(2 * ONE, second))
        assert simulator.waits(made) == 0
        with pytest.raises(FAILURE, match="lives on GPU 1, but this call runs on GPU 0"):
            far.add(ONE)
            js.sync()
        with jax.default_device(second):
            assert totals(far) == [2]
        assert totals(near) == [1]


def test_the_first_call_may_come_under_a_mesh_and_a_transfer_guard():
    x = jnp.ones(1)
    with new() as sums:
        with jax.set_mesh(jax.make_mesh((1,), ("x",))), jax.transfer_guard("disallow"):
            sums.add(x)
        assert totals(sums) == [1]


@pytest.mark.several_devices
def test_a_program_on_several_gpus_calls_on_the_first_of_its_mesh():
    first, second = jax.devices()[:2]
    mesh = jax.sharding.Mesh([[second], [first]], ("x", "y"))
    x = jax.device_put(ONE, jax.NamedSharding(mesh, jax.P()))
    add = js.jit(lambda sums, x: sums.add(x) or sums.get())
    with jax.default_device(second):
        far = new()
    with far, new() as near:
        assert add(far, x) == 1
        with pytest.raises(FAILURE, match="lives on GPU 0, but this call runs on GPU 1"):
            add(near, x)
            js.sync()
