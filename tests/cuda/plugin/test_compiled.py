"""What XLA's GPU compiler makes of our programs. test_plugin.py runs this with the plugin."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from cuda_support import kernels, launchers
from jax.experimental import topologies

import jaxsplice as js

HOPPER = """
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 8 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  driver_version: "13.0.0"  runtime_version: "13.0.0"
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.9  l2_cache_size: 50000000
  memory_bandwidth: 3000000000000  device_memory_size: 80000000000
}
"""
TRANSFERS = re.compile(r" (all-gather|all-to-all|collective-permute|send|recv|copy-start)[-(]")


@functools.cache
def gpus():
    jax.devices()  # Finds the plugin.
    return topologies.get_topology_desc(
        "two", "cuda", target_config=HOPPER, topology="1x1x2"
    ).devices


def array(*shape, count=1, spec=("x",), dtype="float32"):
    sharding = jax.NamedSharding(jax.sharding.Mesh(gpus()[:count], "x"), jax.P(*spec))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def compiled(function, *arguments, **options):
    return jax.jit(function, **options).lower(*arguments).compile().as_text()


def calls(text):
    """Our calls in the order of the schedule."""
    return re.findall(r'custom_call_target="jaxsplice_cuda.*\bop = \\?"([^"\\]*)', text)


def test_the_compiler_looks_handlers_up():
    x = array(4)
    with pytest.raises(jax.errors.JaxRuntimeError, match="jaxsplice_absent"):
        compiled(jax.ffi.ffi_call("jaxsplice_absent", x), x)


@pytest.mark.parametrize("count", [1, 2])
def test_grad_of_vmap_runs_on_each_shard(count):
    def f(a, x):
        y, pull = jax.vjp(jax.vmap(kernels().blend, (None, 0), 0), a, x)
        return y, pull(y)[1]

    text = compiled(f, array(3, count=count, spec=()), array(8, 3, count=count))
    assert calls(text) == ["blend"]
    assert f"f32[{8 // count},3]{{1,0}} custom-call(" in text
    assert not TRANSFERS.search(text)


def test_a_donated_argument_is_updated_with_no_copy():
    text = compiled(launchers().reverse, array(4, 8), donate_argnums=0)
    assert calls(text) == ["reverse"] and " copy(" not in text


def test_a_column_major_argument_gets_its_layout():
    assert re.search(
        r"constraints=\{f32\[3,5\]\{0,1\}", compiled(kernels().matvec, array(3, 5), array(5))
    )


def test_only_capturable_calls_enter_a_command_buffer(tmp_path):
    def thunks(op):
        def f(x):
            return functools.reduce(lambda x, _: op(x), range(8), x)

        folder = tmp_path / op.__name__
        jax.jit(f).lower(array(4, 8)).compile({"xla_dump_to": str(folder)})
        return "".join(path.read_text() for path in folder.glob("*thunk_sequence*"))

    def blend(x):
        return kernels().blend(x, x)

    assert "CommandBuffer" in thunks(blend)
    assert "CommandBuffer" not in (plain := thunks(launchers().reverse)) and "CustomCall" in plain


def test_taps_keep_their_order_and_copy_nothing():
    def first(): ...
    def second(): ...

    def f(x):
        y = js.tap(first, through=x * 2)
        z = kernels().blend(y, y)
        js.tap(second, after=z)
        return z

    text = compiled(f, array(64, 64))
    assert calls(text) == ["tap(first)", "blend", "tap(second)"]
    assert " copy(" not in text and not TRANSFERS.search(text)


@pytest.mark.parametrize("count", [1, 2])
def test_methods_in_a_loop_and_a_tap_on_shards(count, monkeypatch):
    # The shield is an unused callback, which JAX takes only for a device that is present.
    monkeypatch.setattr(js._jax, "shield_from_cache", lambda context: None)
    sums = (
        launchers()
        .Sums._receiver_for({"n": 4})
        .wrap(array(4, count=count, spec=(), dtype="uint32"))
    )

    def f(sums, x):
        def step(total, row):
            sums.add(row)
            return total + sums.get(), None

        total, _ = jax.lax.scan(step, jnp.zeros(4), jnp.ones((5, 4)))
        return js.tap(print, through=x * total)

    text = compiled(f, sums, array(8, 4, count=count))
    assert sorted(calls(text)) == ["Sums.add", "Sums.get", "tap(print)"]
    assert not TRANSFERS.search(text)
