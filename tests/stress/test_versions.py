"""Importing jaxsplice, on a JAX that is supported, too old, or without one of its private names."""

import json

import jax
import pytest
from support import run_python


def test_importing_starts_no_backend():
    printed = run_python("""
        import jaxsplice.embedding
        from jax._src import xla_bridge
        js.host("(x: f32) -> f32")(np.sin)
        print(xla_bridge.backends_are_initialized())
        jnp.zeros(1)
        print(xla_bridge.backends_are_initialized())
    """)
    assert printed.split() == ["False", "True"]


def test_an_old_jax_or_jaxlib_is_refused_by_name():
    printed = run_python(
        """
        for package in (jaxlib, jax):
            package.__version__ = "0.9.2"
            try:
                import jaxsplice
            except ImportError as error:
                print(error)
        """,
        prelude="import jax, jaxlib\n",
    )
    for package, line in zip(["jaxlib", "jax"], printed.splitlines(), strict=True):
        assert f"needs {package} 0.10.2 or later, but {package} 0.9.2 is installed" in line


# JAX itself needs most of these names, so each is gone only while jaxsplice is imported.
PROBE = """
import json, pkgutil, warnings
import jax, jax.extend, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
module, _, name = {path!r}.partition(":")
*parents, last = name.split(".")
owner = pkgutil.resolve_name(module + ":" + ".".join(parents))
owner = owner if last in getattr(owner, "__dict__", ()) else type(owner)
saved = vars(owner)[last]
{change}
import jaxsplice as js
if last not in vars(owner):
    setattr(owner, last, saved)

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    twice, backward = (js.host("(x: f32[...]) -> f32[...]")(lambda x: 2 * x) for _ in range(2))
lost = {{"guard": str(caught[0].message)}} if caught else {{}}
warnings.filterwarnings("error", "jaxsplice cannot offer ops")
twice.defjvp(lambda xs, dxs: (twice(*xs), 2 * dxs[0]))
backward.defvjp(lambda x: (twice(x), None), lambda _, g: (2 * g,))
x = np.arange(4, dtype=np.float32)
mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")

def tapped():
    seen = []
    jax.jit(lambda x: js.tap(seen.append, 2 * x))(x)
    js.sync()
    return seen[0]

def stored():
    @js.resource
    class Box:
        @js.method("(x: f32[n]) -> f32[n]")
        def twice(self, x):
            return 2 * x
    return Box().twice(x)

uses = {{
    "eager": lambda: twice(x),
    "jit": lambda: jax.jit(jax.vmap(twice))(x),
    "grad": lambda: jax.grad(twice)(1.0) * x,
    "batched rule": lambda: jax.grad(lambda x: jax.vmap(backward)(x).sum())(x) * x,
    "checkpoint": lambda: jax.grad(jax.checkpoint(lambda x: twice(x) ** 2 / 8))(2.0) * x,
    "shards": lambda: jax.jit(twice)(jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))),
    "shard_map": lambda: jax.jit(
        jax.shard_map(twice, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    )(x),
    "tap": tapped,
    "resource": stored,
}}
for title, use in uses.items():
    try:
        assert np.array_equal(use(), 2 * x), title
    except (js.Error, RuntimeWarning) as error:
        lost[title] = str(error)
print(json.dumps(lost))
"""
HOISTING = "jax._src.lax.control_flow.loops:_scan_known_hoisting"
if_hoisting = pytest.mark.skipif(jax.__version_info__ >= (0, 12, 2), reason="JAX hoists nothing")
ORDERED = {"tap", "resource"}


def lost_without(path, change="delattr(owner, last)"):
    return json.loads(run_python(PROBE.format(path=path, change=change), prelude=""))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        pytest.param(HOISTING, ORDERED, marks=if_hoisting),
        ("jax._src.core:auto_insert_reshard", {"shard_map"}),
        *(
            pytest.param(*case, marks=pytest.mark.soak)
            for case in [
                ("jax._src.interpreters.pxla:ExecuteReplicated", ORDERED),
                ("jax.interpreters.mlir:TokenSet", ORDERED),
                ("jax._src.interpreters.partial_eval:JaxprStackFrame", ORDERED),
                ("jax._src.core:trace_ctx.is_top_level", ORDERED),
                ("jax._src.dispatch:runtime_tokens", ORDERED),
                ("jax._src.effects:remat_allowed_effects", ORDERED),
                ("jax._src.core:trace_state_strong_ref", {"guard"}),
                ("jax._src.interpreters.batching:BatchTracer", {"batched rule"}),
                ("jax._src.interpreters.mlir:custom_call", {"shards"}),
                ("jax._src.xla_bridge:register_plugin_callbacks", {"shards"}),
            ]
        ),
    ],
)
def test_a_missing_private_name_loses_only_its_feature(path, expected):
    lost = lost_without(path)
    assert set(lost) == expected
    assert any(path.replace(":", ".") in message for message in lost.values())
    assert all("pip install 'jax<=" in message for message in lost.values())


@if_hoisting
def test_ordered_calls_are_refused_if_scan_hoists_in_an_unknown_way():
    change = "setattr(owner, last, lambda jaxpr, consts, other: saved(jaxpr, consts, other))"
    assert set(lost_without(HOISTING, change)) == ORDERED
