"""Programs in which a call fails on only some devices. Run in a process of its own.

Each case gives a function of eight numbers, given the op `half`, which refuses negative ones.
"""

import itertools
import sys

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from sharding.meshes import assert_close, make_mesh, put
from support import FAILURE

import jaxsplice as js

P = jax.P
GOOD = np.arange(1, 9, dtype=np.float32)
seen = []


def _half(x):
    seen.append(float(np.min(x)))
    if np.min(x) < 0:
        raise KeyError(f"negative {np.min(x):.0f}")
    return x / 2


op = js.host("half(x: f32) -> f32")(_half)
op.defjvp(lambda xs, dxs: (op(*xs), dxs[0] / 2))


@js.resource
class Halver:
    @js.method("(x: f32[...]) -> f32[...]")
    def half(self, x):
        return _half(x)


def tapped(x):
    return js.tap(_half, x, through=x) / 2


def on_shards(body, mesh, **options):
    """The sum outside is a collective, at which a device that did not fail would wait."""
    function = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"), **options)
    return lambda x: function(x).sum()


def in_cond(half):
    half = jax.jit(half)  # Lowered once, for a place that all devices reach and one that some do.
    return lambda x: lax.cond(abs(x[0]) > 4, lambda: half(half(x)), lambda: x) + half(abs(x))


def in_loop(half):
    # With NaN or zero in place of a failed result, this loop would never end.
    return lambda x: lax.while_loop(lambda x: ~((x.min() > 0) & (x.max() < 1.5)), half, x)


def in_test(half):
    return lambda x: lax.while_loop(lambda x: half(x).max() > 1, lambda x: (x - 1).clip(1), x)


def in_scan(half):
    return lambda x: lax.scan(lambda x, _: (half(x), None), x, length=2)[0]


def in_loop_with_collective(half):
    def step(x):
        return lax.pmax(half(x) + 0 * lax.axis_index("y"), "y")

    return in_loop(step)


def partitioned(body, mesh):
    rows, function = jax.NamedSharding(mesh, P("x")), custom_partitioning(lambda x: body(x))
    function.def_partition(lambda *_: (mesh, body, rows, (rows,)), sharding_rule="i -> i")
    return lambda x: function(x).sum()


@js.host("half(x: f32[n], none: f32[m]) -> f32[n]")
def _half_once(x, none):
    """Every device gets the same values, and only the first to try them fails."""
    return _half(x) if x.min() >= 0 or next(_tries) == 0 else x / 2


_tries = itertools.count()


def gathered(x):
    return _half_once(x, x[:0])


def called_back(x):
    """JAX's own callback fails, beside a call of ours that adds a collective."""
    found = jax.pure_callback(_half, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    return found + 0 * op(abs(x))


def cases(pure):
    line, grid = make_mesh(x=4), make_mesh(order=[2, 0, 3, 1], x=2, y=2)
    rows = jax.NamedSharding(line, P("x"))

    def uneven(half):
        return lambda x: half(lax.with_sharding_constraint(x[3:], rows)).sum()

    def unrelated(half):
        return lambda x: [half(x).sum(), *(half(abs(x) + i).sum() for i in range(3)), x.max()]

    def inside(wrap, mesh=line, **options):
        return lambda half: on_shards(wrap(half), mesh, **options)

    def nested(half):
        return jax.shard_map(half, in_specs=P("y"), out_specs=P("y"), axis_names={"y"})

    def plain(half):
        return half

    if pure:
        yield "automatic", line, lambda half: lambda x: half(x).sum(), op
        yield "explicit", make_mesh("explicit", x=4), lambda half: lambda x: half(x).sum(), op
        yield "uneven", line, uneven, op
        yield "replicated", line, lambda half: lambda x: half(x[7]) + x.sum(), op
        yield "unrelated collectives", line, unrelated, op
        yield "gathered", line, lambda half: lambda x: half(x).sum() + x.max(), gathered
        yield "custom_partitioning", line, lambda half: partitioned(half, line), op
        yield "loop on shards", grid, lambda half: partitioned(in_loop(half), grid), op
        yield "shard_map", line, inside(jax.vmap), op
        yield "grad", line, lambda half: jax.value_and_grad(inside(in_cond)(half)), op
        yield "composite", line, inside(lambda f: lax.composite(lambda x: f(x), "a.half")), op
        yield "scan", line, inside(in_scan, check_vma=False), op
        yield "cond", line, inside(in_cond, check_vma=False), op
        yield "loop", line, inside(in_loop), op
        yield "loop's test", line, inside(in_test), op
        yield "collective in a loop", grid, inside(in_loop_with_collective, grid), op
        yield "JAX's callback", line, inside(plain), called_back
        yield "JAX's callback in a loop's test", line, inside(in_test), called_back
        yield "partial", grid, inside(plain, grid, axis_names={"x"}), op
        yield "partial loop", grid, inside(in_loop, grid, axis_names={"x"}), op
        yield "nested", grid, inside(lambda f: in_cond(nested(f)), grid, axis_names={"x"}), op
        return
    yield "tap", line, inside(plain), tapped
    yield "tap in a cond", line, inside(in_cond), tapped
    yield "method in a loop", line, inside(in_loop), Halver.per_device(line, "x").half
    yield "shared object", grid, inside(in_loop, grid), Halver.per_device(grid, "x").half
    column = make_mesh(x=4, y=1)
    yield "an axis of size 1 left out", column, inside(in_cond, column, axis_names={"x"}), tapped
    if jax.__version_info__ >= (0, 11):
        yield "partial tap", grid, inside(in_cond, grid, axis_names={"x"}), tapped


def check(pure, names=()):
    for name, mesh, case, half in cases(pure):
        if names and name not in names:
            continue
        print(name, file=sys.stderr, flush=True)
        function, twin = (jax.jit if pure else js.jit)(case(half)), jax.jit(case(lambda x: x / 2))
        good, bad = put(mesh, GOOD, "x"), put(mesh, np.where(GOOD == 8, -8, GOOD), "x")
        seen.clear()
        source = r"(?s)calling callback" if name.startswith("JAX's") else r"half\)?"
        with pytest.raises(FAILURE, match=rf"{source}: .*KeyError: 'negative -8'"):
            jax.block_until_ready(function(bad))
        # No call was given the arbitrary results of the one that failed.
        assert all(each == -8 or 1 / 64 <= each <= 10 for each in seen), seen
        if not pure:
            with pytest.raises(FAILURE, match="negative -8"):
                js.sync()
        assert_close(function(good), twin(good))
