"""js.check passes right ops, and names each planted fault."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from resources import PythonStore

import jaxsplice as js


@pytest.fixture(params=["float32", "float64"])
def args(request):
    with jax.enable_x64(request.param == "float64"):
        random = np.random.default_rng(0)
        yield [random.normal(size=shape).astype(request.param) for shape in [(2, 4, 3), (3,)]]


def twin(a, x):
    return jnp.sin(a @ x)


def make(fault=None):
    """Each rule is right, unless it is the one named: that is off by 2%."""

    def off(name):
        return 1.02 if name == fault else 1.0

    op = js.host("f(a: T[m, n], x: T[n]) -> T[m]")(lambda a, x: np.sin(a @ x))

    def jvp(primals, tangents):
        (a, x), (da, dx) = primals, tangents
        if fault == "directions":
            dx = dx[::-1]
        return op(a, x) * off("jvp primal"), jnp.cos(a @ x) * (da @ x + off("jvp") * dx @ a.T)

    def bwd(saved, g):
        da, dx = jax.vjp(twin, *saved)[1](g)
        return da * off("vjp"), dx

    def vmap(size, batched, a, x):
        return op(a, x) * (off("vmap") if batched[1] else 1), True

    op.defjvp(jvp, batched=True)
    op.defvjp(lambda a, x: (op(a, x) * off("fwd"), (a, x)), bwd)
    op.def_vmap(vmap)
    op.defreference(lambda a, x: twin(a, x) * off("reference"))
    return op


def test_a_right_op_passes(args):
    js.check(make(), *args)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("jvp", r"defjvp\) disagrees with finite differences.*respect to 'x'"),
        ("vjp", r"defvjp\) (disagrees with finite differences|is not the transp).*respect to 'a'"),
        ("jvp primal", "primal output of the JVP rule"),
        ("fwd", "primal output of fwd"),
        ("directions", "several directions"),
        ("vmap", r"def_vmap\) over 'x' disagrees with a loop"),
        ("reference", "kernel disagrees with the reference"),
    ],
)
def test_a_wrong_rule_is_named(fault, message):
    random = np.random.default_rng(0)
    args = [random.normal(size=shape).astype(np.float32) for shape in [(2, 4, 3), (3,)]]
    with pytest.raises(AssertionError, match=f"f: .*{message}"):
        js.check(make(fault), *args)


@pytest.mark.parametrize(
    ("function", "slope", "x"),
    [
        (np.log, lambda x: 1 / x, [1e-2, 0.5, 3.0]),
        (np.log, lambda x: 1 / x, [1e-4, 1.0, 1e4]),
        (np.exp, jnp.exp, 0.0),
        (lambda x: np.sin(200 * x), lambda x: 200 * jnp.cos(200 * x), [0.3, 1.0]),
        (lambda x: 1e3 + x**2, lambda x: 2 * x, [0.5, 2.0]),
        (np.abs, jnp.sign, [-0.01, 1.0]),
        (np.sqrt, lambda x: 0.5 / jnp.sqrt(x), [1e6, 4e6]),
    ],
)
def test_awkward_functions_pass_in_float32_only_when_right(function, slope, x):
    op = js.host("(x: T[...]) -> T[...]")(np.errstate(all="ignore")(lambda x: function(x)))
    op.defjvp(lambda xs, dxs: (op(*xs), slope(*xs) * dxs[0]))
    js.check(op, jnp.array(x))
    op.defjvp(lambda xs, dxs: (op(*xs), 1.2 * slope(*xs) * dxs[0]))
    with pytest.raises(AssertionError, match="finite differences"):
        js.check(op, jnp.array(x))


def test_transposes(args):
    x = args[0][0]
    matrix = np.fft.rfft(np.eye(3)).astype(np.result_type(x, np.complex64))
    op = js.host("rfft(x: T[n]) -> T.complex[n // 2 + 1]")(np.fft.rfft)
    op.deftranspose(lambda g, x: (matrix @ g).real)
    js.check(op, x)
    op.deftranspose(lambda g, x: (matrix.conj() @ g).real)
    with pytest.raises(AssertionError, match=r"deftranspose\) disagrees"):
        js.check(op, x)
    affine = js.host("(x: T[n]) -> T[n]")(lambda x: x + 1)
    affine.deftranspose(lambda g, x: g)
    with pytest.raises(AssertionError, match="declares the op linear"):
        js.check(affine, x)


def test_misused_memory():
    lib = js.native(
        """
        using In = js::In<float, 2>;
        void good(In a, js::Out<float, 1> y) { for (int i = 0; i < 2; ++i) y(i) = a(i, 1); }
        void short_(In a, js::Out<float, 1> y) { y(0) = a(0, 0); }
        void adds(In a, float& y) { y += a(0, 0); }
        void scribbles(In a, float& y) { y = 1, const_cast<float*>(a.data())[1] = 0; }
        void counts(In a, float& y) { static int calls; y = ++calls; }
        """,
        "good(a: f32[m, n].F) -> f32[m]",
        "short_(a: f32[m, n]) -> f32[m]",
        "adds(a: f32[m, n]) -> f32",
        "scribbles(a: f32[m, n].F) -> f32",
        "counts(a: f32[m, n]) -> f32",
    )
    a = jnp.arange(1.0, 13).reshape(2, 2, 3)
    js.check(lib.good, a)
    for op, message in [
        (lib.short_, r"partly unwritten.*2 of 4 elements, the first at \[0, 1\]"),
        (lib.adds, "reads it before writing"),
        (lib.scribbles, "modifies its input 'a'"),
        (lib.counts, "changes between calls"),
        (js.host("(a: f32[n]) -> f32[n]", out=True)(lambda a, out: out[1:].fill(0)), "unwritten"),
        (js.host("(a: f32[n]) -> f32")(lambda a: a.sort()), "modifies an input"),
    ]:
        with pytest.raises(AssertionError, match=message):
            js.check(op, a)
    np.testing.assert_array_equal(a.ravel(), np.arange(1, 13))


def test_items_that_are_not_independent():
    op = js.host("(x: f32[..., n]) -> f32[..., n]")(lambda x: x - x.mean())
    with pytest.raises(AssertionError, match="disagrees with a loop"):
        js.check(op, jnp.arange(3.0))


def test_in_place_integer_and_static_arguments():
    op = js.host("(i: i32, y: f32[n], *, k: float) -> (y, i32)")(lambda i, y, k: (k * y, i + 1))
    op.defjvp(lambda xs, dxs, k: (op(*xs, k=k), (k * dxs[1], None)))
    js.check(op, jnp.arange(2), jnp.ones(3), k=2.5)


def test_writes_are_refused_and_reads_are_checked():
    store = PythonStore()
    js.check(store.peek)
    with pytest.raises(js.Error, match="side effects"):
        js.check(store.push, 1)


def test_an_item_that_is_not_finite_hides_no_fault():
    op = js.host("(x: T) -> T")(lambda x: np.sqrt(x) if x > 0 else np.nan)
    op.defvjp(lambda x: (op(x), x), lambda x, g: (0.5 * g / jnp.sqrt(x),))
    js.check(op, jnp.array([-1.0, 4.0]))
    op.defvjp(lambda x: (op(x), x), lambda x, g: (0.55 * g / jnp.sqrt(x),))
    with pytest.raises(AssertionError, match="defvjp"):
        js.check(op, jnp.array([-1.0, 4.0]))


def _first_item(x):
    return np.broadcast_to(x.reshape(-1, x.shape[-1])[0], x.shape)


@pytest.mark.parametrize(
    ("rule", "kernel", "message"),
    [
        ("vjp", lambda x, g: _first_item(2 * x * g), r"VJP rule \(defvjp\) under jacrev"),
        ("vjp", lambda x, g: 2 * _first_item(x) * g, r"VJP rule \(defvjp\) under vmap disagrees"),
        ("jvp", lambda x, g: 2 * x * _first_item(g), r"JVP rule \(defjvp\) under jacfwd"),
        # Right unless x is shared by lanes that have their own cotangents.
        ("vjp", lambda x, g: (2 * x * g)[: len(x)] + 0 * g, "under jacrev"),
        ("vjp", lambda x, g: 2 * x * g, None),
        ("jvp", lambda x, g: 2 * x * g, None),
    ],
)
def test_rules_are_tried_on_batches_when_given_one_item(rule, kernel, message):
    square = js.host("square(x: T[..., n]) -> T[..., n]")(np.square)
    helper = js.host("(x: T[..., n], g: T[..., n]) -> T[..., n]")(kernel)
    if rule == "vjp":
        square.defvjp(lambda x: (square(x), x), lambda x, g: (helper(x, g),))
    else:
        square.defjvp(lambda xs, dxs: (square(*xs), helper(*xs, *dxs)))
    if message is None:
        js.check(square, jnp.arange(1.0, 4))
        return
    with pytest.raises(AssertionError, match=message):
        js.check(square, jnp.arange(1.0, 4))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x, g: 4 * x * g, r"transpose of the JVP rule \(defjvp\) disagrees with finite"),
        (lambda x, g: 2 * x * _first_item(g), r"transpose of the JVP rule .* under jacrev"),
        (lambda x, g: 2 * x * g, None),
    ],
)
def test_reverse_mode_is_tried_when_it_comes_from_the_jvp_rule(kernel, message):
    square = js.host("square(x: T[n]) -> T[n]")(np.square)
    helper = js.host("(x: T[..., n], g: T[..., n]) -> T[..., n]")
    push, pull = helper(lambda x, g: 2 * x * g), helper(kernel)
    push.deftranspose(lambda g, x, _: pull(x, g), wrt="g")
    square.defjvp(lambda xs, dxs: (square(*xs), push(*xs, *dxs)))
    with pytest.raises(AssertionError, match=message) if message else contextlib.nullcontext():
        js.check(square, jnp.arange(1.0, 4))


@pytest.mark.parametrize("rule", ["jvp", "vjp"])
def test_the_results_that_a_rule_computes_are_tried_on_batches(rule):
    square = js.host("square(x: T[n]) -> T[n]")(np.square)
    helper = js.host("(x: T[..., n]) -> T[..., n]")(lambda x: _first_item(x) ** 2)
    if rule == "vjp":
        square.defvjp(lambda x: (helper(x), x), lambda x, g: (2 * x * g,))
    else:
        square.defjvp(lambda xs, dxs: (helper(*xs), 2 * xs[0] * dxs[0]))
    with pytest.raises(AssertionError, match=rf"def{rule}\) under vmap disagrees"):
        js.check(square, jnp.arange(1.0, 4))


@pytest.mark.parametrize(
    ("function", "x"),
    [(np.exp, [0.0, 0.0]), (lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True), [1.0, 3.0])],
)
def test_lanes_differ_where_scaling_would_change_nothing(function, x):
    make = js.host("(x: T[..., n]) -> T[..., n]")
    js.check(make(lambda x: function(x)), jnp.array(x))
    with pytest.raises(AssertionError, match="disagrees with a loop"):
        js.check(make(lambda x: function(_first_item(x))), jnp.array(x))


@pytest.mark.parametrize("rule", ["jvp", "vjp"])
@pytest.mark.parametrize("wrong", [None, "xz", "xyz"])
def test_a_rule_is_tried_with_each_choice_of_moving_arguments(rule, wrong):
    op = js.host("(x: f32, y: f32, z: f32) -> f32")(lambda x, y, z: x * y * z)

    def slopes(xs, moving):
        scale = 1.05 if "".join(itertools.compress("xyz", moving)) == wrong else 1
        return [scale * xs[0] * xs[1] * xs[2] / x for x in xs]

    def jvp(xs, dxs):
        moving = [not isinstance(dx, jax.custom_derivatives.SymbolicZero) for dx in dxs]
        pairs = itertools.compress(zip(slopes(xs, moving), dxs, strict=True), moving)
        return op(*xs), sum(slope * dx for slope, dx in pairs)

    def fwd(*given):
        xs = [each.value for each in given]
        return op(*xs), slopes(xs, [each.perturbed for each in given])

    if rule == "jvp":
        op.defjvp(jvp, symbolic_zeros=True)
    else:
        op.defvjp(fwd, lambda saved, g: tuple(g * each for each in saved), symbolic_zeros=True)
    if wrong is None:
        js.check(op, 2.0, 3.0, 5.0)
        return
    names = " and ".join(map(repr, wrong))
    with pytest.raises(AssertionError, match=rf"def{rule}\) with respect to {names} disagrees"):
        js.check(op, 2.0, 3.0, 5.0)


def test_a_key_differs_between_lanes():
    def draw():
        return js.host("draw(key: key) -> Draw(u=f32, n=i32)")(lambda key: (key.random(), 0))

    right, wrong, key = draw(), draw(), jax.random.key(0)
    right.def_vmap(lambda size, batched, keys: (right(keys), (True, True)))
    wrong.def_vmap(lambda size, batched, keys: (wrong(keys[0]), (False, False)))
    js.check(right, key)
    with pytest.raises(AssertionError, match="over 'key' disagrees with a loop in the result 'u'"):
        js.check(wrong, key)
