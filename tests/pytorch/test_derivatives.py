"""Derivatives that PyTorch itself gets wrong, beside finite differences or the same in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import FAILURE
from torch import nn
from torch.nn import functional

from jaxsplice import torch as jst

A, B, WEIGHTS = torch.tensor(np.random.default_rng(0).normal(size=(3, 4, 4)))
EYE = torch.eye(4, dtype=torch.float64)
ROWS = torch.tensor([[0] * 4, [1] * 4] * 2)


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def along_a_curve(operator):
    """A scalar function of a scalar, in which the operator's argument is `t * B` and more."""

    def scalar(t):
        found = operator(t.expm1() * B).flatten()
        return (found * WEIGHTS.flatten()[: len(found)] / 4).sin().sum()

    return scalar


def differentiated(f, modes):
    """The letters are forward or reverse mode, from the outermost in."""
    for mode in reversed(modes):
        f = jax.grad(f) if mode == "r" else lambda t, f=f: jax.jvp(f, (t,), (1.0,))[1]
    return f


def by_differences(scalar, order):
    """The derivative at 0 of a polynomial through plain PyTorch's values."""
    steps = np.linspace(-1, 1, 11)
    values = [scalar(torch.tensor(step / 50)).item() for step in steps]
    return np.polynomial.Polynomial.fit(steps / 50, values, 10).deriv(order)(0)


CASES = {
    "layer_norm": (lambda d: functional.layer_norm(A + d, (4,), d[0] + 1, d[1]), "ff rf rrr"),
    "instance_norm": (lambda d: functional.instance_norm((A + d)[None], weight=d[0] + 1), "rf frr"),
    "batch_norm": (lambda d: functional.batch_norm(A + d, None, None, A[0], d[0], True), "rrr"),
    "running batch_norm": (lambda d: functional.batch_norm(d, A[0], A[1] ** 2, d[0], d[1]), "ff"),
    "weight_norm": (lambda d: torch._weight_norm(A + d, d[:, :1] + 1), "f rr"),
    "det": (lambda d: (A + d).det(), "rr ff rrr"),
    "singular det": (lambda d: torch.linalg.det(torch.arange(4).diag() + d), "r f rr rrr"),
    "det of zeros": (lambda d: d.det() + d[:3, :3].det() + d[:2, :2].det(), "rr rrr"),
    "logdet": (lambda d: (A @ A.T + EYE + d).logdet(), "ff rf"),
    "solve": (lambda d: torch.linalg.solve(A + 3 * EYE + d, d + 1), "ff rf"),
    "eigh": (lambda d: torch.linalg.eigh(A @ A.T + d + d.T)[1] ** 2, "rf"),
    "cholesky_inverse": (lambda d: torch.cholesky_inverse((A + 3 * EYE + d).tril()), "f fr"),
    "triangular_solve": (lambda d: torch.triangular_solve(A, 3 * EYE + A + d)[0], "f fr"),
    "scatter_reduce": (lambda d: A.scatter_reduce(0, ROWS[:1], A + d, "prod"), "r"),
    "scatter_reduce_": (lambda d: (A + d).scatter_reduce_(0, ROWS[:3], d, "mean"), "r f"),
    "logcumsumexp": (lambda d: (A + d).logcumsumexp(0), "rrr"),
    "sinc": (lambda d: (d + EYE / 2).sinc(), "fr"),
}


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize("name", CASES)
def test_operators_that_pytorch_differentiates_wrongly(name):
    operator, orders = CASES[name]
    scalar = along_a_curve(operator)
    f = jst.function(scalar)
    found = jax.jit(lambda t: [differentiated(f, modes)(t) for modes in orders.split()])(0.0)
    expected = [by_differences(scalar, len(modes)) for modes in orders.split()]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("operator", "modes", "message"),
    [
        (lambda d: torch.native_layer_norm(A + d, (4,), None, None, 1e-5)[0], "rf", "layer_norm"),
        (lambda d: torch.embedding(A + d, ROWS[:, 0], 0), "f", "derivative of embedding"),
        (torch.special.i1, "rrr", "derivative of i1"),
        (lambda d: A.scatter_reduce(0, ROWS, A + d, "prod"), "f", "scatter_reduce"),
        (lambda d: torch.func.jvp(torch.sin, (d,), (A,))[1], "r", "uses forward mode"),
    ],
)
def test_what_cannot_be_trusted_is_refused_by_name(operator, modes, message):
    f = jst.function(along_a_curve(operator))
    with pytest.raises(FAILURE, match=message):
        differentiated(f, modes)(0.0).block_until_ready()


def test_a_physics_informed_loss_through_layer_norm():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(1, 3), nn.LayerNorm(3), nn.Tanh()).double()
    apply, params = jst.module(network)

    def twin(p, t):
        hidden = jax.nn.standardize(p["0.weight"] @ t + p["0.bias"], epsilon=1e-5)
        return jnp.tanh(hidden * p["1.weight"] + p["1.bias"])

    def gradient(apply):
        def residual(p, t):
            u = lambda t: apply(p, t[None]).sum()  # noqa: E731
            return differentiated(u, "f")(t) - differentiated(u, "rr")(t)

        loss = lambda p: jnp.sum(jax.vmap(residual, (None, 0))(p, jnp.array([0.3, 0.7])) ** 2)  # noqa: E731
        return jax.jit(jax.grad(loss))(params)

    jax.tree.map(np.testing.assert_allclose, gradient(apply), gradient(twin))


def test_a_custom_jvp_has_a_second_order():
    class Cube(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x**3)
        backward = jvp = staticmethod(lambda context, g: 3 * context.saved_tensors[0] ** 2 * g)

        @staticmethod
        def setup_context(context, xs, y):
            context.save_for_backward(*xs)
            context.save_for_forward(*xs)

    cube = jst.function(Cube.apply)
    assert [differentiated(cube, modes)(2.0) for modes in ("ff", "fr", "rf", "rr")] == [12] * 4
    assert jax.jacfwd(jax.jacfwd(cube))(2.0) == 12


def test_forward_mode_twice_with_complex_numbers():
    def second(f):
        return differentiated(lambda t: f(t * (1 + 2j) + 1j), "ff")(0.3)

    found = second(jst.function(lambda z: z.sin() * z.conj()))
    np.testing.assert_allclose(found, second(lambda z: jnp.sin(z) * z.conj()))


def test_a_function_that_takes_a_gradient_itself():
    def energy(x):
        return functional.layer_norm(x, (4,)).sin() @ A[0]

    def force(x):
        return torch.autograd.grad(energy(x.requires_grad_()), x, create_graph=True)[0]

    x = jnp.asarray(B[0].numpy())
    twin = jax.grad(lambda x: jnp.sin(jax.nn.standardize(x, epsilon=1e-5)) @ A[0].numpy())
    for jacobian in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(jacobian(jst.function(force))(x), jax.jit(jacobian(twin))(x))
    found = jax.hessian(jst.function(torch.func.grad(energy)))(x)
    np.testing.assert_allclose(found, jax.jit(jax.hessian(twin))(x))
    with pytest.raises(FAILURE, match=r"use torch\.func\.grad"):
        jax.hessian(jst.function(force))(x).block_until_ready()


@pytest.mark.parametrize("where", ["tensor", "node", "module"])
def test_a_hook_is_refused_beyond_a_gradient(where):
    hooked = nn.Identity()
    hooked.register_full_backward_hook(lambda module, gradients, _: (-gradients[0],))

    @jst.function
    def reversed_cube(x):
        y = hooked(x) if where == "module" else x * 1
        if where == "tensor" and y.requires_grad:
            y.register_hook(torch.neg)
        if where == "node" and y.grad_fn:
            y.grad_fn.register_prehook(lambda gradients: (-gradients[0],))
        return y**3

    assert jax.grad(reversed_cube)(1.0) == jax.grad(jax.checkpoint(reversed_cube))(1.0) == -3
    for beyond in (jax.jacfwd(reversed_cube), differentiated(reversed_cube, "rr")):
        with pytest.raises(FAILURE, match=r"gradient hook|autograd\.Function"):
            beyond(1.0).block_until_ready()


@pytest.mark.parametrize("options", [{"scale_grad_by_freq": True}, {"padding_idx": 1}])
def test_an_embeddings_gradient_is_the_same_in_each_mode(options):
    module, indices = nn.Embedding(3, 1, **options).double(), np.array([[1, 0, 0], [1, 2, 0]])
    apply, params = jst.module(module)
    sum(module(torch.tensor(row)).sum() for row in indices).backward()

    def shared(weight):
        return jax.vmap(lambda row: apply({"weight": weight}, row))(indices).sum()

    def separate(weight):
        return jax.vmap(apply)({"weight": jnp.stack([weight, weight])}, indices).sum()

    for slope in (jax.grad(shared), jax.jacfwd(shared), jax.grad(separate)):
        np.testing.assert_allclose(slope(params["weight"]), module.weight.grad)
    scale = lambda t: shared(params["weight"] * t**2)  # noqa: E731
    expected = 2 * (module.weight.grad * module.weight).sum().item()
    np.testing.assert_allclose(differentiated(scale, "ff")(1.0), expected)


def test_torchscript_is_refused_where_it_would_be_wrong():
    unit = torch.jit.CompilationUnit("def det(x):\n    return torch.det(x)\n")
    f = jst.function(lambda x: unit.det(x))
    assert f(2 * jnp.eye(2)) == 4
    with pytest.raises(FAILURE, match="derivative of det"):
        jax.grad(f)(jnp.eye(2)).block_until_ready()
