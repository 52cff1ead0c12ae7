"""PyTorch functions under every transformation, beside the same function in JAX."""

import collections
import functools
import pickle
import threading

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import FAILURE, run_python

import jaxsplice as js
from jaxsplice import torch as jst

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(3, 4)) / 2, RNG.normal(size=(2, 4)) / 2
TOLERANCE = {"float32": 1e-5, "float64": 1e-12, "bfloat16": 6e-2}


def close(found, expected, tolerance=1e-5):
    def leaf(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, complex), np.asarray(b, complex)
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(initial=1), rtol=0)

    jax.tree.map(leaf, found, expected)


def layer(xp):
    return lambda w, x: xp.tanh(w @ x) * xp.exp(x[0])


def total(f):
    return lambda *args: jnp.sum(f(*args) ** 2)


def rows(f):
    return jax.vmap(f, (None, 0))


def scanned(f):
    return lambda w, xs: jax.lax.scan(lambda w, x: (w + f(w, x)[:, None], None), w, xs)[0]


BOTH = (0, 1)
OF_ONE = {
    "value": lambda f: f,
    "grad": lambda f: jax.value_and_grad(total(f), BOTH),
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, xs),
    "hessian": lambda f: jax.hessian(total(f), BOTH),
}
OF_ONE_MORE = {
    "jacfwd": lambda f: jax.jacfwd(f, 1),
    "jacrev twice": lambda f: jax.jacrev(jax.jacrev(f)),
    "jacfwd twice": lambda f: jax.jacfwd(jax.jacfwd(f, 1)),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f, 1), 1),
    "third order": lambda f: jax.jacrev(jax.hessian(total(f), 1), 1),
    "linearize": lambda f: lambda *xs: jax.linearize(f, *xs)[1](*xs),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f))),
}
OF_A_BATCH = {
    "vmap": rows,
    "vmap twice": lambda f: lambda w, xs: jax.vmap(rows(f), (2, None))(jnp.dstack([w, -w]), xs),
    "empty": lambda f: lambda w, xs: jax.value_and_grad(total(rows(f)))(w, xs[:0]),
    "grad of vmap": lambda f: jax.grad(total(rows(f)), BOTH),
    "vmap of grad": lambda f: rows(jax.grad(total(f), BOTH)),
    "grad of scan": lambda f: jax.grad(total(scanned(f)), BOTH),
}
ours, theirs = jst.function(layer(torch)), layer(jnp)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", [*OF_ONE, "vmap"])
def test_each_type(name, dtype):
    with jax.enable_x64(dtype == "float64"):
        w, xs = jnp.asarray(W, dtype), jnp.asarray(X, dtype)
        transform, x = (rows, xs) if name == "vmap" else (OF_ONE[name], xs[0])
        close(jax.jit(transform(ours))(w, x), jax.jit(transform(theirs))(w, x), TOLERANCE[dtype])


@pytest.mark.parametrize("name", OF_ONE_MORE | OF_A_BATCH)
def test_compositions(name):
    transform = (OF_ONE_MORE | OF_A_BATCH)[name]
    w, x = np.float32(W), np.float32(X if name in OF_A_BATCH else X[0])
    close(jax.jit(transform(ours))(w, x), jax.jit(transform(theirs))(w, x))


@pytest.mark.parametrize("name", OF_ONE)
def test_without_jit(name):
    w, x = jnp.float32(W), jnp.float32(X[0])
    close(OF_ONE[name](ours)(w, x), jax.jit(OF_ONE[name](theirs))(w, x))


def test_complex_numbers():
    def f(xp):
        return lambda z, x: xp.sin(z) * xp.conj(z) * x + xp.abs(z)

    def all_modes(f, z, x):
        second = jax.grad(lambda z: jnp.abs(jax.grad(lambda z: f(z, x).imag.sum())(z)).sum())
        return jax.jvp(f, (z, x), (z, x)), jax.vjp(f, z, x)[1](z), second(z)

    args = np.complex64(X[0] + 1j * X[1]), np.float32(W[0])
    run = jax.jit(all_modes, static_argnums=0)
    close(run(jst.function(f(torch)), *args), run(f(jnp), *args))


def test_pytrees_keywords_integers_and_named_results():
    @jst.function
    def f(tree, scale, *, dim, mode):
        assert (type(dim), mode, tree["none"]) == (int, "max", None)
        return {"top": torch.max(tree["x"] * scale, dim), "unused": tree["i"] + 1}

    def top(x):
        found = f({"x": x, "i": np.arange(2), "none": None}, 2.0, dim=1, mode="max")
        return found["top"].values.sum(), found

    gradient, found = jax.grad(top, has_aux=True)(np.float32(X))
    close(gradient, jax.grad(lambda x: 2 * x.max(1).sum())(np.float32(X)))
    close((found["top"].indices, found["unused"]), (jnp.argmax(X, 1), jnp.array([1, 2])))
    assert jax.jvp(top, (jnp.float32(X),), (jnp.ones(X.shape),))[1][0] == 4
    assert jst.function(lambda x: None)(1.0) is None
    with pytest.raises(FAILURE, match="does not fit in"):
        jst.function(lambda i: i.long() << 40)(jnp.int32(1)).block_until_ready()


def test_shapes_come_from_no_data_and_buffers_are_shared():
    addresses = []

    @functools.cache
    def window(size):
        return torch.arange(size)

    @jst.function
    def f(x):
        if type(x) is torch.Tensor:
            addresses.append(x.data_ptr())
        return x * window(len(x))

    assert jax.eval_shape(f, jnp.ones(3)).shape == (3,) and not addresses
    x = jnp.ones(3)
    assert f(x).tolist() == [0, 1, 2]
    assert addresses == [x.unsafe_buffer_pointer()]


def test_a_function_that_needs_values_states_its_results():
    def branching(x):
        if x.sum() < 0:
            x.neg_()
        return x**3

    with pytest.raises(js.Error, match=r"branching failed on tensors .* result_shape_dtypes="):
        jst.function(branching)(jnp.ones(2))
    f, x = jst.function(branching, result_shape_dtypes=lambda x: x), jnp.float32([[1, 2], [-1, -2]])

    def twin(x):
        return jnp.where(x.sum() < 0, -x, x) ** 3

    def both(f):
        return jax.jit(lambda x: (jax.vmap(f)(x), jax.vmap(jax.hessian(total(f)))(x)))

    close(both(f)(x), both(twin)(x))
    assert x.tolist() == [[1, 2], [-1, -2]]
    with pytest.raises(FAILURE, match=r"returned the shapes \[\(2,\)\], not \[\(2, 2\)\]"):
        jst.function(branching, result_shape_dtypes=x)(x[0]).block_until_ready()


def test_a_custom_gradient_is_used_and_cannot_change_the_cotangent():
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient.clamp_(-1, 1)

    f, x = jst.function(Clip.apply), jnp.array([0.5, 3.0])
    assert jax.vjp(f, x)[1](x)[0].tolist() == [0.5, 1] and x.tolist() == [0.5, 3]
    assert jax.jit(jax.vmap(jax.grad(total(f))))(x / 2).tolist() == [0.5, 1]
    with pytest.raises(FAILURE, match="must implement the jvp"):
        jax.block_until_ready(jax.jvp(f, (x,), (x,)))


def test_a_backward_that_is_once_differentiable_gives_no_second_order():
    class Cube(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x**3)
        setup_context = staticmethod(lambda context, xs, y: context.save_for_backward(*xs))

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(context, g):
            return 3 * g * context.saved_tensors[0] ** 2

    cube, x = jst.function(lambda x: Cube.apply(x) + x), jnp.array([1.0, 2.0])
    close(jax.vmap(jax.grad(cube))(x), 3 * x**2 + 1)
    slopes = jax.grad(lambda x: jax.vmap(cube)(x).sum())
    for slope in (lambda x: jax.grad(cube)(x[0]), jax.vmap(jax.grad(cube)), slopes):
        with pytest.raises(FAILURE, match="backward is marked once_differentiable"):
            jax.block_until_ready(jax.jacrev(slope)(x))


def test_the_callers_modes_make_no_difference():
    def force(w, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad((w @ x[:, None]).sum(), x)[0]

    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            close(jst.function(force)(W, X[0]), np.float32(W.sum(0)))


def test_mistakes():
    x = jnp.ones(2)
    for call, message in [
        (lambda: jst.function(3), "needs a function"),
        (lambda: jst.module(torch.sin), "needs a torch.nn.Module"),
        (lambda: ours(torch.ones(2), x), "takes JAX arrays"),
        (lambda: ours({1}, x), "must be hashable"),
        (lambda: ours(jax.random.key(0), x), "cannot be a tensor"),
        (lambda: ours(x, jnp.ones(3)), "failed on tensors"),
        (lambda: jst.function(torch.layer_norm)(x, (2,), eps=1e-5), "functools.partial"),
        (lambda: jst.function(len)(x), "pytree of tensors"),
        (lambda: jst.function(torch.sin, result_shape_dtypes=[2])(x), "must hold"),
        (lambda: jax.export.export(jax.jit(ours))(W, X[0]), "cannot be exported"),
    ]:
        with pytest.raises(js.Error, match=message):
            call()


@pytest.mark.several_devices
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_batches(kind):
    w, xs = np.float32(W), np.float32(X)
    expected = jax.value_and_grad(total(rows(theirs)), BOTH)(w, xs)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,))):
        shards = jax.shard_map(rows(ours), in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
        for f in (rows(ours), shards):
            found = jax.jit(jax.value_and_grad(total(f), BOTH))(w, jax.device_put(xs, jax.P("x")))
            close(found, expected)


def test_forward_mode_from_several_threads():
    push, w, x = jax.jit(OF_ONE["jvp"](ours)), jnp.float32(W), jnp.float32(X[0])
    expected, found = push(w, x), []

    def work():
        found.extend(jax.block_until_ready([push(w, x) for _ in range(30)]))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    close(found, [expected] * 90)


@jst.function
def decorated(x):
    return x.sin()


def test_pickling():
    for function in (jst.function(torch.sin), decorated):
        assert jax.grad(pickle.loads(pickle.dumps(function)))(0.0) == 1
    slope = jax.jit(jax.grad(jst.function(lambda x: x.sin())))
    assert slope(0.0) == pickle.loads(cloudpickle.dumps(slope))(0.0) == 1


def test_dlpack_reaches_pytorch_in_bfloat16():
    @js.host("(x: bf16[...]) -> bf16[...]", dlpack=True)
    def double(x, out, stream):
        return torch.mul(torch.from_dlpack(x), 2, out=torch.from_dlpack(out))

    x = jnp.bfloat16(X)
    close(double(x), 2 * x, 0)


def test_pytorch_is_imported_only_when_asked_for_and_a_kept_argument_stays_readable():
    printed = run_python("""
        import sys
        print("torch" in sys.modules)
        from jaxsplice import torch as jst

        kept = []
        f = jst.function(lambda x: kept.append(x[1:]) or x.sum())
        for value in (1, 2):  # Freed memory of this size is unmapped.
            jax.jit(lambda v: f(jnp.full(9_000_000, v)))(np.float32(value)).block_until_ready()
        print([int(each[-1]) for each in kept[2:]])
    """)
    assert printed.splitlines() == ["False", "[1, 2]"]


def test_a_new_tensor_can_be_filled_in():
    def rotation(angle):
        matrix = torch.eye(2)
        matrix[0, 0], matrix[0, 1] = angle.cos(), -angle.sin()
        matrix.view(4)[2:] *= 2
        return matrix

    twin = lambda a: jnp.array([[jnp.cos(a), -jnp.sin(a)], [0, 2]])  # noqa: E731
    for transform in (lambda f: f, jax.jacfwd, jax.jacrev):
        close(transform(jst.function(rotation))(0.3), transform(twin)(0.3))


def test_elements_that_depend_on_an_argument_are_not_made_up():
    with pytest.raises(js.Error, match="result_shape_dtypes="):
        jst.function(lambda x: x * torch.zeros(()).add_(x).tolist())(1.0)


def test_no_grad_stops_forward_mode_too():
    def scaled(x):
        with torch.no_grad():
            scale = (x * x).sum()
        return (x * x).sum() * scale

    close(jax.hessian(jst.function(scaled))(jnp.array([1.0, 2.0])), 10 * jnp.eye(2))


def test_a_hook_runs_under_vmap():
    @jst.function
    def reversed_square(x):
        y = x * 1
        if y.requires_grad:
            y.register_hook(torch.neg)
        return y * y

    x = jnp.arange(3.0)
    close(jax.vmap(jax.grad(reversed_square))(x), -2 * x)
    close(jax.grad(lambda x: jax.vmap(reversed_square)(x).sum())(x), -2 * x)


def test_stated_results_are_matched_by_key():
    def heads(x):
        return collections.OrderedDict(out=[x, 2 * x], aux=3 * x)

    x = jnp.ones(2)
    found = jst.function(heads, result_shape_dtypes={"out": (x, x), "aux": x})(x)
    close(found, {"out": (x, 2 * x), "aux": 3 * x})
    with pytest.raises(FAILURE, match="the function returned"):
        jst.function(heads, result_shape_dtypes=(x, x, x))(x)[0].block_until_ready()


def test_a_function_may_close_over_a_result_that_is_on_its_way():
    run_python("""
        import torch
        from jaxsplice import torch as jst
        slow, a = jax.jit(lambda a: jst.function(torch.abs)(a @ a @ a)[0, 0]), jnp.eye(1500)
        slow(a).block_until_ready()
        pending = slow(a)
        assert jst.function(lambda x: x + float(pending))(1.0) == 2
    """)


def test_dicts_and_keywords_keep_their_order():
    def joined(first, **rest):
        return torch.stack([*first[0]["inner"].values(), first[0]["alone"], *rest.values()])

    inner = collections.defaultdict(list, z=1.0, a=2.0)
    f = jst.function(joined)
    assert f([{"inner": inner, "alone": 3.0}], y=4.0, b=5.0).tolist() == [1, 2, 3, 4, 5]
    assert f([{"inner": inner, "alone": 3.0}], b=5.0, y=4.0).tolist() == [1, 2, 3, 5, 4]
    ordered = [{"inner": collections.OrderedDict(inner), "alone": 3.0}]
    assert jax.jit(f)(ordered).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "lookup",
    [
        lambda table, i: torch.nn.functional.embedding(i, table.T.T * 2),
        lambda table, i: torch.nn.functional.one_hot(i.long(), 3),
        lambda table, i: table.index_fill(0, i.long(), -1),
    ],
)
def test_an_index_stays_in_its_own_item_under_vmap(lookup):
    f, tables = jax.vmap(jst.function(lookup)), np.arange(6, dtype=np.float32).reshape(2, 3, 1)
    indices = np.int32([[2], [0]])
    expected = list(map(lookup, torch.tensor(tables), torch.tensor(indices)))
    np.testing.assert_array_equal(f(tables, indices), torch.stack(expected))
    for wrong in ([[4], [0]], [[0], [-4]]):
        with pytest.raises(FAILURE, match=r"out of (range|bounds)|Class values"):
            f(tables, np.int32(wrong)).block_until_ready()
