"""Inside each of JAX's higher-order primitives, an ordered call runs once or is refused by name."""

import contextlib
import functools
import gc
import importlib
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.experimental.compute_on import compute_on
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from resources import library, pushed
from support import run_python

import jaxsplice as js


def under(setting, construct):
    """The construct as one of JAX's upgrade flags builds it. Older versions lack some flags."""

    def wrapped(f, x):
        flag = getattr(jax._src.config, setting, None)
        with flag(True) if flag is not None else contextlib.nullcontext():
            return construct(f, x)

    return wrapped


def custom_jvp(f, x):
    g = jax.custom_jvp(f)
    g.defjvp(lambda xs, dxs: (f(*xs), 2 * dxs[0]))
    return g(x)


def custom_vjp(f, x, **options):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, g: (2 * g,), **options)
    return g(x)


def custom_vmap(f, x):
    g = jax.custom_batching.custom_vmap(f)
    g.def_vmap(lambda size, batched, x: (f(x), True))
    return g(x)


def partitioned(f, x):
    g = custom_partitioning(f)
    g.def_partition(partition=None, sharding_rule="->")
    return g(x)


def sharded(f, x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x)


def with_metadata(f, x):
    call = getattr(importlib.import_module("jax._src.xla_metadata"), "xla_metadata_call", None)
    return (call(f, a="b") if call else f)(x)


def in_order(f, x):
    if jax.__version_info__ < (0, 11):
        return f(x)
    order = importlib.import_module("jax.experimental.overlap").program_order
    return order(order(f, enforce=False), enforce=True)(x)


def on_device(f, x):
    module = importlib.import_module("jax._src.compute_on")
    wrap = getattr(module, "compute_on2", compute_on)
    return wrap(f, compute_type="device", out_memory_spaces=jax.memory.Space.Device)(x)


def stateful(f, x):
    def update(ref):
        ref[...] = f(ref[...])

    return importlib.import_module("jax._src.state.discharge").run_state(update)(x)


def call(f, x):
    closed = jax.make_jaxpr(f)(x)
    core = jax._src.core
    if hasattr(core, "closed_call_p") and core.closed_call_p.name == "closed_call":
        wrapped = jax.extend.linear_util.wrap_init(
            jaxpr_as_fun(closed), debug_info=closed.jaxpr.debug_info
        )
        return core.closed_call_p.bind(x, subfuns=(wrapped,), call_jaxpr=closed)[0]
    consts = jax._src.interpreters.partial_eval.convert_constvars_jaxpr(closed)
    return core.eval_jaxpr_p.bind(*closed.consts, x, call_jaxpr=consts)[0]


def root(f, x):
    return lax.custom_root(lambda y: y - 2 * x, x, lambda _, x: f(x), lambda _, y: y)


def scatter(f, x):
    return x[None].at[0].apply(f)[0]


def window(f, x):
    return lax.reduce_window(x[None], 0.0, lambda a, b: f(a + b), (1,), (1,), "VALID")[0]


# For each primitive, ways to compute f(x) inside it, where f doubles its argument.
CONSTRUCTS = {
    "jit": [lambda f, x: jax.jit(f)(x), lambda f, x: checkify.checkify(f)(x)[1]],
    "scan": [scan := lambda f, x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0]],
    "while": [
        lambda f, x: lax.while_loop(lambda c: c[0] < 1, lambda c: (1, f(c[1])), (0, x))[1],
        lambda f, x: lax.while_loop(lambda c: f(c) < 0, lambda c: c, x) * 2,
    ],
    "cond": [
        lambda f, x: lax.cond(x > 0, f, lambda x: x, x),
        lambda f, x: lax.platform_dependent(x, cpu=f, default=f),
    ],
    "remat2": [checkpoint := lambda f, x: jax.checkpoint(f)(x)],
    "custom_jvp_call": [custom_jvp],
    "custom_vjp_call": [custom_vjp],
    "remat_opt": [functools.partial(custom_vjp, optimize_remat=True)],
    "custom_vmap_call": [custom_vmap],
    "call_hi_primitive": [
        under("remat3", checkpoint),
        under("scan3", scan),
        under("custom_jvp3", custom_jvp),
        under("custom_vjp3", custom_vjp),
        lambda f, x: jax.custom_derivatives.linear_call(
            lambda _, x: f(x), lambda _, g: 2 * g, (), x
        ),
        root,
    ],
    "custom_linear_solve": [
        lambda f, x: (
            2 * lax.custom_linear_solve(lambda y: y, x, lambda _, b: b + 0 * f(1.0), lambda _, b: b)
        )
    ],
    "shard_map": [sharded],
    "composite": [lambda f, x: lax.composite(f, "test.double")(x)],
    "custom_partitioning": [partitioned],
    "compute_on": [on_device],
    "xla_metadata_call": [with_metadata],
    "program_order": [in_order],
    "run_state": [stateful],
    "eval_jaxpr": [call],
    "scatter": [scatter],
    "reduce": [lambda f, x: lax.reduce(x[None], 0.0, lambda a, b: f(a + b), (0,))],
    "reduce_window": [window],
}
# These hold no code of the user's, or none that could reach a CPU or a CUDA handler.
OUT_OF_REACH = {
    "Their code is JAX's own": [
        *(f"scatter-{name}" for name in ("add", "sub", "mul", "min", "max")),
        "select_and_scatter",
    ],
    "JAX makes them from those above": [
        "call",
        "closed_call",
        "call_hi_primitive_linearized",
        "linear_call",
        "custom_transpose_call",
    ],
    "Pallas and cuDNN compile their code themselves": [
        *("core_map", "jaxpr_call", "mpmd_map", "run_scoped", "pallas_call", "cudnn_fusion"),
        *("dot_product_attention_fwd", "dot_product_attention_bwd"),
    ],
}
CASES = {f"{name}-{i}": way for name, ways in CONSTRUCTS.items() for i, way in enumerate(ways)}
# Users rely on these, so refusing is not enough.
MUST_RUN = re.compile("jit|scan|cond|remat2|custom_.*_call|shard_map|call_hi_primitive-[0235]")


def test_every_higher_order_primitive_is_listed():
    """If this fails, JAX has a new one. Add it to CONSTRUCTS, or say why it is out of reach."""
    printed = run_python(
        "from state.test_constructs import higher_order_primitives as f; print(*f())"
    )
    listed = {*CONSTRUCTS, *(name for names in OUT_OF_REACH.values() for name in names)}
    assert {"scan", "composite", "reduce"} < set(printed.split()) <= listed


def higher_order_primitives():
    """The primitives with a rule that takes code, by the names of its parameters."""
    importlib.import_module("jax.experimental.pallas")
    tables = [mlir._lowerings, *mlir._platform_specific_lowerings.values()]
    for primitive in [each for each in gc.get_objects() if isinstance(each, Primitive)]:
        rules = [primitive.abstract_eval, *(t[primitive].rule for t in tables if primitive in t)]
        rules += [c.cell_contents for c in getattr(rules[0], "__closure__", None) or ()]
        names = set()
        for rule in filter(callable, rules):
            with contextlib.suppress(ValueError):
                names |= set(inspect.signature(rule).parameters)
        holds_code = any(re.search("jaxpr|branches|call$|callee|^_prim$", name) for name in names)
        if holds_code and not primitive.name.startswith("jaxsplice"):
            yield primitive.name


USES = {
    "eager": lambda g: g(jnp.float32(3)),
    "jit": lambda g: jax.jit(g)(3.0),
    "js.jit": lambda g: js.jit(g)(3.0),
    "unused": lambda g: jax.jit(lambda x: (g(x), 2 * x)[1])(3.0),
    "grad": lambda g: 3 * js.jit(jax.grad(g))(3.0),
    "grad of checkpoint": lambda g: 3 * js.jit(jax.grad(jax.checkpoint(g)))(3.0),
    "unused in a linearized checkpoint": lambda g: js.jit(
        lambda x: jax.linearize(jax.checkpoint(lambda x: (g(x), 2 * x)[1]), x)[0]
    )(3.0),
}


def doubling(method, seen):
    return lambda x: (method(1), js.tap(seen.append, 1), 2 * x)[-1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_call_runs_once_or_is_refused_by_name(case):
    construct = CASES[case]
    for use, run in USES.items():
        try:
            run(functools.partial(construct, lambda x: 2 * x))
        except (NotImplementedError, ValueError, TypeError, AssertionError):
            assert use != "jit"
            continue  # JAX itself cannot do this.
        # The devices of a shard_map cannot write to one object, and JAX does not let
        # custom_partitioning close over anything.
        store, seen, writes = library().Store(), [], construct not in (sharded, partitioned)
        f = doubling(store.push if writes else abs, seen)
        try:
            result = run(functools.partial(construct, f))
        except js.Error as error:
            has_no_reverse = construct is custom_vmap and "linearized" in use
            assert "tap(append)" in str(error) and (has_no_reverse or not MUST_RUN.match(case)), use
            assert (store.peek(), seen) == (0, []), use
        else:
            js.sync()
            # A derivative of a linear solve is another solve.
            times = 2 if case.startswith("custom_linear_solve") and "grad" in use else 1
            assert (result, store.peek()) == (6, pushed(*[1] * len(seen) * writes)), use
            assert 1 <= len(seen) <= times, use


@pytest.mark.parametrize(
    "construct",
    [root, under("custom_jvp3", custom_jvp), under("custom_vjp3", custom_vjp)],
    ids=["custom_root", "custom_jvp3", "custom_vjp3"],
)
def test_a_high_level_primitive_keeps_its_calls_under_vmap_and_in_a_scan(construct):
    seen = []
    f = functools.partial(construct, lambda x: (js.tap(seen.append, x), 2 * x)[1])
    unused = jax.jit(lambda x: (jax.vmap(f)(x), x.sum())[1])
    assert jax.jit(jax.grad(unused))(jnp.ones(2)).tolist() == [1, 1]
    assert jax.jit(jax.grad(lambda x: scan(f, x)))(3.0) == 2
    gradient = under("remat3", under("custom_vjp3", under("custom_jvp3", jax.grad(checkpoint, 1))))
    assert gradient(f, 4.0) == 2
    js.sync()
    assert [each.tolist() for each in seen] == [[1, 1], 3, 4]


def test_a_checkpoint_that_uses_no_array_is_kept(jit):
    seen = []
    marked = jax.checkpoint(lambda x: (js.tap(seen.append, "here"), jnp.sin(x))[1])
    jit(lambda x: (marked(x), x)[1])(1.0)
    js.sync()
    assert seen == ["here"]


@pytest.mark.parametrize(
    "derive", [jax.grad, lambda f: lambda x: jax.linearize(f, x)[1](1.0)], ids=["grad", "linearize"]
)
def test_a_checkpoint_does_not_put_off_a_custom_vmap(derive):
    seen = []
    f = functools.partial(custom_vmap, lambda x: (js.tap(seen.append, x), 2 * x)[1])

    def slope(beside):
        return js.jit(derive(jax.checkpoint(lambda x: (beside(x), 3 * x)[1])))(1.0)

    with pytest.raises(js.Error, match=r"tap\(append\) is inside the primitive 'custom_vmap"):
        slope(f)
    assert slope(functools.partial(custom_vjp, f)) == slope(lambda x: f(lax.stop_gradient(x))) == 3
    js.sync()
    assert seen == [1, 1]


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_the_new_checkpoint_does_not_repeat_a_call_that_only_a_rule_makes(kind):
    seen = []

    def tapped(x):
        js.tap(seen.append, x)
        return 2 * x

    def gradient(function, x):
        if kind == "jvp":
            f = jax.custom_jvp(function)
            f.defjvp(lambda xs, dxs: (tapped(*xs), 2 * dxs[0]))
        else:
            f = jax.custom_vjp(function)
            f.defvjp(lambda x: (tapped(x), None), lambda _, g: (2 * g,))
        return js.jit(jax.grad(jax.checkpoint(f)))(x)

    upgraded = under("custom_jvp3", under("custom_vjp3", gradient))
    with pytest.raises(js.Error, match=r"tap\(append\) is called by the derivative rule"):
        under("remat3", upgraded)(lambda x: 2 * x, 1.0)
    assert under("remat3", upgraded)(tapped, 2.0) == upgraded(lambda x: 2 * x, 3.0) == 2
    js.sync()
    assert seen == [2, 3]


def test_the_new_custom_jvp_runs_a_call_that_only_its_rule_makes():
    seen = []
    js.tap(seen.append, "start")

    def slope(beside, x):
        f = jax.custom_jvp(lambda x: 2 * x)
        f.defjvp(lambda xs, dxs: (beside(*xs), 2 * dxs[0]))
        return js.jit(jax.grad(lambda x: (f(x), 3 * x)[1]))(x)

    assert under("custom_jvp3", slope)(lambda x: (js.tap(seen.append, x), 2 * x)[1], 1.0) == 3
    js.sync()
    assert seen == ["start", 1]


@pytest.mark.parametrize("how", [lambda f: f, jax.jit, js.jit], ids=["eager", "jax.jit", "js.jit"])
def test_a_batched_while_loop_may_read_in_its_predicate_and_body(Store, how):
    store, x = Store(), np.array([[0, 5, 20], [9, 10, -3]], np.int32)
    store.push(9)

    def count_up(x):
        return lax.while_loop(lambda x: x < store.peek(), lambda x: x + store.peek() // 5, x)

    expected = np.where(x < 10, 10 + x % 2, x)
    np.testing.assert_array_equal(how(jax.vmap(count_up))(x[0]), expected[0])
    np.testing.assert_array_equal(how(jax.vmap(jax.vmap(count_up), 1, 1))(x), expected)


def test_a_batched_cond_may_read(Store, jit):
    store, x = Store(), jnp.array([-1.0, 4.0, 9.0])
    store.push(2)

    def f(x):
        return lax.cond(x > 0, lambda: store.peek() * jnp.sqrt(x), lambda: x - store.peek())

    values, slopes = jit(jax.vmap(jax.value_and_grad(f)))(x)
    np.testing.assert_allclose([values, slopes], [[-4, 6, 9], [1, 0.75, 0.5]])
    np.testing.assert_allclose(jit(jax.grad(lambda x: jax.vmap(f)(x).sum()))(x), slopes)


def test_writes_and_taps_run_in_a_cond_and_a_while_that_all_lanes_share(Store, jit):
    store, seen = Store(), []

    def report(i, x):
        js.tap(lambda i, x: seen.append((int(i), x.tolist())), i, x)
        store.add(i, jnp.full(2, x))

    def chain(x):
        def step(i, x):
            lax.cond(i % 2 == 0, report, lambda i, x: None, i, x)
            return x + 1

        return lax.while_loop(lambda c: c[0] < 4, lambda c: (c[0] + 1, step(*c)), (0, x))[1]

    np.testing.assert_array_equal(jit(jax.vmap(chain))(jnp.arange(2.0)), [4, 5])
    np.testing.assert_array_equal(store.lookup(jnp.arange(3), 0.0)[:, 0], [1, 0, 5])
    assert seen == [(0, [0, 1]), (2, [2, 3])]


def test_checkify_runs_a_loops_predicate_once_for_each_test(jit):
    seen = []

    def goes_on(i):
        js.tap(seen.append, i)
        checkify.check(i != 2, "reached two")
        return i < 3

    error, last = jit(checkify.checkify(lambda i: lax.while_loop(goes_on, lambda i: i + 1, i)))(0)
    js.sync()
    assert (last, seen) == (3, [0, 1, 2, 3])
    assert "reached two" in error.get()
