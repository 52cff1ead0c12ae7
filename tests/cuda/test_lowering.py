"""What programs hold when they are lowered for a GPU, or for a platform with no handler."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda_support import calls, kernels, launchers, lowered
from support import lower_for

import jaxsplice as js

X = jnp.ones((8, 3))
BLEND = "jaxsplice_cuda_capturable:blend"
TRANSFERS = re.compile(r"stablehlo\.(send|recv|infeed|outfeed)|callback|device_placement")


def blend(a, x):
    return kernels().blend(a, x)


@pytest.mark.parametrize(
    "function",
    [
        blend,
        jax.vmap(jax.vmap(blend, (None, 0)), (0, None)),
        jax.value_and_grad(lambda a, x: blend(a, x).sum(), (0, 1)),
        lambda a, x: jax.lax.scan(lambda c, row: (blend(c, row), None), a[0], x)[0],
    ],
    ids=["plain", "vmap", "grad", "scan"],
)
def test_a_marked_function_is_one_call_and_no_transfer(function):
    text = lowered(function, X, X)
    assert calls(text) == [BLEND]
    assert not TRANSFERS.search(text)


def test_a_shared_argument_is_not_broadcast():
    assert "(tensor<1x1xf32>, tensor<8x3xf32>)" in lowered(blend, 2.0, X)


def test_only_marked_launchers_may_be_replayed():
    lib = launchers()
    assert calls(lowered(lambda x: lib.reverse(lib.scale(x, 2.0)), X)) == [
        "jaxsplice_cuda_capturable:scale",
        "jaxsplice_cuda:reverse",
    ]


def test_host_code_is_staged_and_never_replayed():
    negate = js.host("negate(x: f32) -> f32")(lambda x: -x)

    def f(x):
        y = negate(kernels().running_total(x))
        return js.tap(print, through=y)

    text = lowered(f, X)
    assert calls(text) == [
        f"jaxsplice_cuda:{op}" for op in ("running_total", "negate", "tap(print)")
    ]
    assert not TRANSFERS.search(text)


def test_the_cpu_keeps_its_own_function():
    np.testing.assert_array_equal(launchers().scale(X, 2.0), 2 * X)
    with pytest.raises(js.Error, match=r"reverse has no kernel for cpu.*defreference"):
        lowered(launchers().reverse, X, platform="cpu")


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(kind):
    mesh = jax.sharding.Mesh(jax.devices(), "x", axis_types=kind)
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))
    text = lowered(jax.value_and_grad(lambda x: blend(x, x).sum()), x)
    assert "jaxsplice_cuda_capturable" in text and "sdy.sharding_rule" in text
    assert "all_gather" not in text and not TRANSFERS.search(text)


def test_one_export_serves_both_platforms():
    export = jax.export.export(
        jax.jit(jax.vmap(blend)), platforms=("cpu", "cuda"), disabled_checks=js.export_checks()
    )
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32)
    exported = jax.export.deserialize(export(shape, shape).serialize(vjp_order=1))
    assert {BLEND, "jaxsplice:blend"} <= {*calls(exported.mlir_module())}
    np.testing.assert_array_equal(exported.call(2 * X, 3 * X), 6 * X)


def test_a_tpu_gets_the_reference_or_an_error():
    negate = js.host("(x: f32) -> f32")(lambda x: -x)
    negate.defreference(jnp.negative)
    assert "stablehlo.negate" in lowered(negate, X, platform="tpu")
    with pytest.raises(js.Error, match=r"running_total has no kernel for tpu.*defreference"):
        lowered(kernels().running_total, X, platform="tpu")
    with pytest.raises(js.Error, match="taps run only on the CPU and on CUDA"):
        lowered(lambda x: js.tap(print, x), X, platform="tpu")


def per_item(m, by, *, k):
    assert m.flags.f_contiguous and not m.flags.writeable
    return m.sum(0) * by + k, int(m.argmax())


def whole(m, by, *, k):
    assert by.ndim == 0
    return m.sum(-2) * by + k, m.reshape(*m.shape[:-2], -1).argmax(-1)


def in_place(m, by, *, k, out):
    assert out is m
    out *= by + k


@pytest.mark.parametrize(
    ("signature", "function"),
    [
        ("(m: f32[r, c].F, by: f32, *, k: int) -> (f32[c], i32)", per_item),
        ("(m: f32[..., r, c], by: f32, *, k: int) -> (f32[..., c], i32[...])", whole),
        ("(m: f32[r, c], by: f32, *, k: int) -> m", in_place),
    ],
)
def test_the_callback_agrees_with_the_runtime(signature, function, monkeypatch):
    m, by = np.random.default_rng(0).normal(size=(2, 1, 3, 4)).astype("f"), jnp.arange(5.0)

    def batched():
        op = js.host(signature, out=function is in_place)(function)
        return jax.jit(jax.vmap(lambda by: op(m, by, k=2)))

    # JAX lowers a callback only for a platform that is present, so the CPU stands in.
    expected = batched()(by)
    lower_for(monkeypatch, "tpu")
    assert "callback" in batched().lower(by).as_text()
    jax.tree.map(np.testing.assert_array_equal, batched()(by), expected)
