"""Functions and classes from `cuda=`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda_support import launchers

import jaxsplice as js

FAILURE = (jax.errors.JaxRuntimeError, ValueError)
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_a_launcher_runs_once_for_each_item():
    by = np.float32([1, 2, 3])
    np.testing.assert_array_equal(launchers().scale(X, by), X * by[:, None])


def test_a_whole_batch_in_place_with_scratch():
    x = jnp.asarray(X)
    np.testing.assert_array_equal(jax.vmap(launchers().reverse)(x), X[..., ::-1])
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize(
    ("statics", "message"),
    [
        ({"threads": 5000}, "launch_with: cudaErrorInvalid"),
        ({"threads": -1}, "launch_with: std::invalid_argument: threads is negative"),
        ({"threads": 1, "scratch": 2**62}, "launch_with: .*out of memory for .* scratch"),
    ],
)
def test_a_failure_names_the_op_and_spoils_nothing(statics, message):
    with pytest.raises(FAILURE, match=message):
        launchers().launch_with(1.0, **statics).block_until_ready()
    assert launchers().launch_with(2.0, threads=1) == 2


def test_a_capturable_launcher_gets_no_scratch():
    with pytest.raises(
        FAILURE, match=r"replayed_with_scratch: .*JS_CAPTURABLE cannot take scratch"
    ):
        launchers().replayed_with_scratch(1.0).block_until_ready()


def test_each_device_keeps_one_handle():
    def numbers():
        placed = (jax.device_put(1.0, device) for device in jax.devices())
        return [int(launchers().handle_number(x)) for x in placed]

    assert sorted(numbers()) == list(range(1, jax.device_count() + 1))
    assert numbers() == numbers()


@pytest.mark.parametrize("jit", [jax.jit, js.jit])
def test_methods_run_in_program_order(jit):
    @jit
    def run(sums, rows):
        return jax.lax.scan(lambda s, row: (s.add(row) or s, s.get()), sums, rows)[1]

    with launchers().Sums(n=4) as sums:
        np.testing.assert_array_equal(run(sums, X[0]), X[0].cumsum(0))
        np.testing.assert_array_equal(sums.get(), X[0].sum(0))


def test_a_closed_object_is_an_error_in_a_compiled_program():
    sums = launchers().Sums(n=4)
    get = js.jit(lambda: sums.get())
    get()
    sums.close()
    with pytest.raises(FAILURE, match=r"Sums.get: the handle names no live object"):
        get().block_until_ready()
        js.sync()
    with contextlib.suppress(*FAILURE):
        js.sync()


def test_a_failed_allocation_fails_the_constructor():
    with pytest.raises(js.Error, match="Sums: cudaErrorMemoryAllocation"):
        launchers().Sums(n=2**45)


def test_an_adopted_object_outlives_its_handle():
    lib = launchers()
    with lib.Maker() as maker:
        address = int(np.asarray(maker.address_of_sums()).view(np.uint64)[0])
        for expected in (1, 2):
            with lib.Sums.adopt(address, owner=maker, device=jax.devices()[0], n=3) as sums:
                sums.add(jnp.ones(3))
                np.testing.assert_array_equal(sums.get(), [expected] * 3)


@pytest.mark.several_devices
def test_an_object_refuses_another_device():
    with jax.default_device(jax.devices()[1]):
        sums = launchers().Sums(n=4)
        sums.add(X[0, 1])
    with pytest.raises(FAILURE, match=r"Sums.add: the object lives on GPU 1, but .* on GPU 0"):
        sums.add(X[0, 0])
        js.sync()
    with jax.default_device(jax.devices()[1]):
        np.testing.assert_array_equal(sums.get(), X[0, 1])


def test_one_object_for_each_device():
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    sums = launchers().Sums.per_device(mesh, "x", n=2)

    @js.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    def add(x):
        sums.add(x)
        return sums.get()

    x = jnp.arange(2.0 * mesh.size)
    add(x)
    np.testing.assert_array_equal(add(x), 2 * x)


@pytest.mark.several_devices
def test_check_runs_on_the_default_device():
    with jax.default_device(jax.devices()[1]), launchers().Sums(n=4) as sums:
        assert js.check(sums.get) is None  # On another GPU the call would be refused.
