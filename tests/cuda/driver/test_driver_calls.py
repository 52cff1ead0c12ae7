"""What the runtime's handlers ask of the driver, and in what order.

"enter" and "leave" bracket a handler. A kernel is queued by "launch", and executes at "run".
"""

import gc
import weakref

import emulated_gpu
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda_support import kernels, launchers
from sharding import failing

import jaxsplice as js
from jaxsplice._build.cuda import toolchain as cuda_toolchain

FAILURE = (jax.errors.JaxRuntimeError, ValueError)
X = np.arange(12, dtype=np.float32).reshape(3, 4)


def log_of(work, *, events=False):
    """Pinned memory and events are made on first use, which depends on the tests before."""
    js.sync()
    emulated_gpu.take_log()
    jax.block_until_ready(work())
    js.sync()
    hidden = ("pin", "event create") if events else ("pin", "event")
    return [line for line in emulated_gpu.take_log() if not line.startswith(hidden)]


def test_a_broadcast_batch_is_one_launch_and_nothing_else():
    lib, a, x = kernels(), jnp.ones((2, 1, 3, 1)), jnp.ones((5, 1, 7))
    assert log_of(lambda: lib.blend(a, x), events=True) == ["enter", "launch", "leave", "run"]


def test_scratch_is_given_back_after_each_item_with_no_wait():
    lib = launchers()
    log = log_of(lambda: lib.launch_with(jnp.ones(2), threads=1, scratch=8), events=True)
    assert log == ["enter", *["allocate", "launch", "free"] * 2, "leave", "run", "run"]


def test_scratch_is_given_back_after_a_failure():
    lib = launchers()

    def fail():
        with pytest.raises(FAILURE):
            lib.launch_with(1.0, threads=-1).block_until_ready()

    assert log_of(fail) == ["enter", "allocate", "free", "leave"]


def test_an_in_place_result_with_its_own_buffer_is_filled_first():
    lib, found = launchers(), []
    emulated_gpu.driver.emulator_separate_results(1)
    try:
        log = log_of(lambda: found.append(np.asarray(lib.reverse(X))))
    finally:
        emulated_gpu.driver.emulator_separate_results(0)
    assert log[:4] == ["enter", "on_device 48", "allocate", "launch"]
    np.testing.assert_array_equal(found[0], X[:, ::-1])


def test_staging_copies_waits_once_and_copies_back():
    @js.host("(x: f32[..., n], y: f32) -> f32[...]")
    def total(x, y):
        emulated_gpu.note("function")
        return x.sum(-1) + y

    assert log_of(lambda: total(X, 1.0), events=True) == [
        "enter",
        "event follow",  # The last user of this pinned memory may still be copying out of it.
        "to_host 48",
        "to_host 4",
        "wait",
        "function",
        "to_device 12",
        "event record",
        "leave",
    ]
    emulated_gpu.take_log()
    total(X, 2.0).block_until_ready()
    assert "pin" not in emulated_gpu.take_log()


def test_a_reference_comes_before_staging_and_a_kernel_before_it():
    double = js.host("(x: f32) -> f32")(lambda x: 2 * x)
    double.defreference(lambda x: 2 * x)
    assert log_of(lambda: double(X)) == []
    lib = kernels()
    lib.matvec.defreference(jnp.matmul)
    assert "launch" in log_of(lambda: lib.matvec(X, X[0]))


@pytest.mark.parametrize("keyword", ["after", "through"])
def test_a_tap_waits_and_copies_nothing(keyword):
    def f(x):
        return js.tap(lambda: emulated_gpu.note("tap"), **{keyword: x * 2})

    assert log_of(lambda: js.jit(f)(X), events=True) == ["enter", "wait", "tap", "leave"]


def test_a_tap_copies_only_its_values():
    log = log_of(lambda: js.jit(lambda x: js.tap(lambda _: None, x[0], after=x * 2))(X))
    assert log == ["enter", "to_host 16", "wait", "leave"]


def test_a_tap_on_shards_copies_no_shard():
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    x = jax.device_put(jnp.ones((4, 25)), jax.NamedSharding(mesh, jax.P("x")))
    log = log_of(lambda: js.jit(lambda x: js.tap(lambda: None, through=x * 2))(x))
    assert not [line for line in log if line.startswith("to_")]


def test_an_object_is_destroyed_after_its_queued_work():
    lib = launchers()

    def life():
        with jax.default_device(jax.devices()[2]), lib.Sums(n=4) as sums:
            sums.add(X[0])

    gc.collect()
    assert log_of(life) == [
        "cudaMalloc on 2",
        "wait for default stream",
        *["enter", "to_host 16", "wait", "launch", "leave"],  # The copy is of the handle.
        "wait for event",
        "run",
        "cudaFree on 2",
    ]


def test_a_driver_error_names_the_op():
    negate = js.host("negate(x: f32) -> f32")(lambda x: -x)
    emulated_gpu.driver.emulator_fail_once(b"wait")
    with pytest.raises(FAILURE, match="negate: cuStreamSynchronize failed: unspecified launch"):
        negate(1.0).block_until_ready()
    assert negate(1.0) == -1


def test_the_handler_does_not_keep_a_python_function():
    def function(x):
        return x

    js.host("(x: f32) -> f32")(function)(1.0).block_until_ready()
    alive = weakref.ref(function)
    del function
    jax.clear_caches()
    gc.collect()
    js.sync()
    gc.collect()
    assert alive() is None


def test_an_exported_program_loads_its_device_code_when_it_runs(monkeypatch):
    def library():
        source = "JS_KERNEL void triple(float x, float& y) { y = 3 * x; }"
        return js.native(source, "triple(x: f32) -> f32")

    lib = library()
    with monkeypatch.context() as patch:  # As if another process had done the lowering.
        patch.setattr(js._runtime, "add_cuda", lambda *arguments: None)
        patch.setattr("jaxsplice._kernels.cuda._registrations", {})
        exported = jax.export.export(jax.jit(lib.triple), disabled_checks=js.export_checks())(X)
    library()
    np.testing.assert_array_equal(exported.call(X), 3 * X)


def test_code_is_built_for_the_gpus_that_are_present():
    assert cuda_toolchain.architecture_flags([], saving=False) == [
        "-gencode=arch=compute_86,code=[sm_86,compute_86]",
        "-gencode=arch=compute_90,code=[sm_90,compute_90]",
    ]


@pytest.mark.parametrize(
    ("pure", "names"), [(True, ["uneven", "loop"]), (False, ["tap in a cond"])]
)
def test_a_failure_on_one_gpu_reaches_all(pure, names):
    failing.check(pure, names)
