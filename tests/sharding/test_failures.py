"""A call that fails on only some devices fails on all. A device left waiting ends the process."""

import jax
import numpy as np
import pytest
from sharding.meshes import make_mesh, put, random, run
from sharding.subjects import library
from support import run_python

import jaxsplice as js

P = jax.P
IMPATIENT = {
    "JAX_NUM_CPU_DEVICES": "4",
    "XLA_FLAGS": "--xla_cpu_collective_call_terminate_timeout_seconds=20",
}


def with_short_timeout(devices):
    """An environment in which XLA ends the process if a device is two seconds late."""
    steps = "warn_stuck", "terminate"
    flags = [f"--xla_cpu_collective_call_{each}_timeout_seconds=1" for each in steps]
    return {"JAX_NUM_CPU_DEVICES": str(devices), "XLA_FLAGS": " ".join(flags)}


@pytest.mark.parametrize("pure", [True, False])
@pytest.mark.several_devices
def test_every_device_raises_and_the_next_call_works(pure):
    run_python(f"from sharding import failing\nfailing.check({pure})", env=IMPATIENT, timeout=90)


@pytest.mark.cpu_only("it is about the timeout of the CPU's collectives")
def test_devices_wait_for_a_slow_shard_for_longer_than_xla_would():
    """There are more devices than cores, and JAX's own collectives stand between the calls."""
    run_python(
        """
        import os, time
        from concurrent.futures import ThreadPoolExecutor
        from sharding.failing import on_shards
        from sharding.meshes import make_mesh, put
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

        def wait(x):
            time.sleep(2.5 * (x.min() < 0))
            return 2 * x

        slow = js.host("(x: f32[...]) -> f32[...]")(wait)
        meshes = [make_mesh(order=range(i, i + 4), x=4) for i in (0, 4, 8, 12)]
        source = '''#include <thread>
        void nap(float x, float& y) {
          if (x != x) throw x;
          std::this_thread::sleep_for(std::chrono::milliseconds(x < 0 ? 2500 : 0));
          y = 2 * x;
        }'''
        nap = jax.jit(on_shards(js.native(source, "nap(x: f32) -> f32").nap, meshes[3]))
        like = put(meshes[3], np.ones(8, np.float32), "x")
        branch = lambda x: jax.lax.cond(x[0] < 1, slow, lambda x: 2 * x, x)
        programs = [
            jax.jit(lambda x: slow(x).sum()),
            jax.jit(on_shards(branch, meshes[1])),
            js.jit(lambda x: 2 * js.tap(wait, x, through=x).sum()),
            jax.export.export(nap, disabled_checks=js.export_checks())(like).call,
        ]
        values = np.arange(-1, 7, dtype=np.float32)
        with ThreadPoolExecutor() as pool:
            totals = pool.map(lambda f, mesh: float(f(put(mesh, values, "x"))), programs, meshes)
        assert list(totals) == [40] * 4

        x = put(make_mesh(x=8), values, "x")
        chains = jax.jit(lambda x: sum(slow(x + i).sum() + (x * i).max() for i in range(1, 9)))
        assert all(chains(x) == 1112 for _ in range(50))
        """,
        env=with_short_timeout(devices=16),
        timeout=60,
    )


@pytest.mark.cpu_only("it is about the timeout of the CPU's collectives")
def test_a_slow_shard_is_awaited_by_its_own_group_where_others_take_another_branch():
    run_python(
        """
        import time
        from concurrent.futures import ThreadPoolExecutor
        from jax import lax
        from sharding.meshes import make_mesh, put

        @js.host("(x: f32[...]) -> f32[...]")
        def slow(x):
            time.sleep(2.5 * (x.max() == 8))
            return 2 * x

        def over(axes, body, **mesh):
            specs = dict(in_specs=jax.P(tuple(axes)), out_specs=jax.P(tuple(axes)))
            return jax.shard_map(body, **specs, **mesh, axis_names=set(axes), check_vma=False)

        def branch(body):
            return lambda x: lax.cond(x[0] > 4, body, lambda x: 2 * x, x)

        def after_collective(x):
            step = lambda c: (slow(c[0] + lax.psum(c[0] - c[0], "y")), c[0][0] < 0)
            return lax.while_loop(lambda c: c[1], step, (x, True))[0]

        def before_collective(x):
            late = slow(x)
            return 0 * lax.psum(x, "y") + late  # XLA runs this psum first.

        def called_back(x):
            nap = lambda x: time.sleep(2.5 * (np.asarray(x).max() == 8)) or x
            return 16 * slow(jax.pure_callback(nap, jax.ShapeDtypeStruct(x.shape, x.dtype), x) / 16)

        cases = [
            (dict(x=2, y=2), "xy", branch(before_collective)),
            (dict(x=2, y=2), "x", branch(slow)),
            (dict(x=2, y=2), "x", branch(over("y", slow))),
            (dict(x=2, y=2, z=1), "x", branch(over("y", slow))),
            (dict(x=2, y=2, z=2), "x", branch(over("y", slow))),
            (dict(x=2, y=2), "xy", after_collective),
            (dict(x=2, y=2, z=1), "xy", after_collective),
            (dict(x=2, y=2, z=2), "xy", after_collective),
        ]
        values, devices, programs = np.arange(1, 9, dtype=np.float32), iter(range(40)), []
        for sizes, axes, body in cases:
            order = [next(devices) for _ in range(np.prod(list(sizes.values())))]
            mesh = make_mesh(order=order[::-1], **sizes)
            x = put(mesh, values, tuple(sizes))
            programs.append((jax.jit(over(axes, body, mesh=mesh)).lower(x).compile(), x))
        with ThreadPoolExecutor(len(programs)) as pool:
            found = list(pool.map(lambda each: each[0](each[1]).tolist(), programs))
        assert found == [(2 * values).tolist()] * len(cases), found
        # By itself, as any other call would keep the process from looking idle.
        assert jax.jit(over("xyz", called_back, mesh=mesh))(x).tolist() == found[0]
        source = '''#include <unistd.h>
        float nap(float x) noexcept { return sleep(3 * (x > 7)), x; }'''
        nap = js.native(source, "nap(x: f32) -> f32").nap
        assert jax.jit(lambda x: 16 * slow(nap(x) / 16))(x).tolist() == found[0]
        """,
        env=with_short_timeout(devices=40),
        timeout=60,
    )


def test_a_waiting_device_does_not_need_the_gil():
    run_python(
        """
        import ctypes
        from sharding.meshes import make_mesh, put

        source = '''#include <thread>
        void nap(float x, float& y) {
          if (x != x) throw x;
          std::this_thread::sleep_for(std::chrono::milliseconds(int(y = x)));
        }'''
        nap = jax.jit(js.native(source, "nap(x: f32) -> f32").nap)
        found = nap(put(make_mesh(x=2), np.float32([100, 1300]), "x"))
        ctypes.PyDLL(None).sleep(4)  # It keeps the GIL.
        assert found.tolist() == [100, 1300]
        """,
        env=with_short_timeout(devices=2),
        timeout=60,
    )


def test_a_kernel_that_cannot_fail_needs_no_collective():
    mesh, wave = make_mesh(x=4), library().wave
    a, x = random(3, 2), put(mesh, random(8, 2), "x")
    on_shards = jax.shard_map(wave, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    assert not run(wave, a, x)[1]
    assert not run(on_shards, a, x)[1]


def test_a_status_is_not_shared_on_one_device():
    negate = js.host("(x: f32) -> f32")(np.negative)
    assert "fence" not in jax.jit(negate).lower(random(4)).as_text()


@pytest.mark.several_devices
def test_exported_and_relinked_programs():
    run_python(
        """
        import pytest
        from sharding.failing import GOOD, in_cond, in_loop, on_shards
        from sharding.meshes import assert_close, make_mesh, put
        from support import FAILURE

        def build(test):
            source = "#include <stdexcept>\\nvoid half(float x, float& y) { %s y = x / 2; }" % test
            return js.native(source, "half(x: f32) -> f32")

        safe, strict = build(""), build('if (x < 0) throw std::domain_error("negative");')
        line, grid = make_mesh(x=4), make_mesh(x=2, y=2)

        for mesh, case in [
            (line, lambda half: lambda x: half(x).sum()),
            (line, lambda half: on_shards(in_cond(half), line)),
            (grid, lambda half: on_shards(in_loop(half), grid, axis_names={"x"})),
        ]:
            good, bad = put(mesh, GOOD, "x"), put(mesh, np.where(GOOD == 8, -8, GOOD), "x")

            def export(lib):
                checks = js.export_checks()
                made = jax.export.export(jax.jit(case(lib.half)), disabled_checks=checks)(good)
                return jax.export.deserialize(made.serialize())

            for program in (js.relink(export(safe), strict), js.relink(export(strict), strict)):
                with pytest.raises(FAILURE, match="half: .*negative"):
                    np.asarray(program.call(bad))
                assert_close(program.call(good), jax.jit(case(lambda x: x / 2))(good))
        """,
        env=IMPATIENT,
        timeout=90,
    )


@pytest.mark.cpu_only("on a GPU the other devices are left at XLA's collective")
def test_failures_that_are_not_ours_to_share_abort_nothing():
    run_python(
        """
        import hashlib, threading
        import pytest
        from sharding.failing import GOOD, on_shards, op
        from sharding.meshes import make_mesh, put
        from support import FAILURE

        def load_data():
            while True:
                hashlib.sha256(bytes(1 << 20))

        threading.Thread(target=load_data, daemon=True).start()
        source = "void liar(float x, float& y) noexcept { if (x < 0) throw x; y = x; }"
        liar, mesh = js.native(source, "liar(x: f32) -> f32").liar, make_mesh(x=4)
        good, bad = put(mesh, GOOD, "x"), put(mesh, np.where(GOOD == 8, -8, GOOD), "x")
        total = jax.jit(on_shards(lambda x: op(liar(x)), mesh))
        with pytest.raises(FAILURE, match="liar|another device"):
            float(total(bad))
        assert total(good) == GOOD.sum() / 2

        def debugged(x):
            jax.debug.callback(lambda x: 1 / int(x.min() > 0), x)
            return op(abs(x))

        total = jax.jit(on_shards(debugged, mesh))
        with pytest.raises(FAILURE, match="ZeroDivisionError"):
            float(total(bad))
        assert total(good) == GOOD.sum() / 2
        """,
        env={**IMPATIENT, "XLA_FLAGS": "--xla_cpu_collective_call_terminate_timeout_seconds=2"},
    )
