"""PyTorch functions that write to their arguments, or that depend on state."""

import random
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import FAILURE

import jaxsplice as js
from jaxsplice import torch as jst

RNG = np.random.default_rng(0)


def test_a_cached_tensor_without_data_is_never_used():
    cache = {}
    f = jst.function(lambda x: x + cache.setdefault("ones", torch.ones_like(x)))
    with pytest.raises(js.Error, match="an earlier call computed"):
        f(jnp.ones(2))


@pytest.mark.parametrize(
    "change",
    [
        torch.nn.ReLU(inplace=True),
        lambda x: (x.view(-1).clamp_(min=0), x)[1],
        lambda x: (x.data.relu_(), torch.relu(x))[1],
    ],
    ids=["relu", "view", "data"],
)
def test_the_callers_array_never_changes(change):
    f, x = jst.function(change), jnp.array([-1.0, 2.0])
    assert f(x).tolist() == jax.vmap(f)(x).tolist() == jax.jvp(f, (x,), (x,))[1].tolist() == [0, 2]
    assert jax.vjp(f, x)[1](x)[0].tolist() == [0, 2]
    assert x.tolist() == [-1, 2]


def test_a_backward_that_writes_to_an_argument_gets_a_copy():
    class Rude(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**2

        @staticmethod
        def backward(ctx, gradient):
            return ctx.saved_tensors[0].mul_(2) * gradient

    x = jnp.float32(3)
    assert jax.grad(jst.function(Rude.apply))(x) == 6 and x == 3


def test_a_write_that_tracing_did_not_see_is_reported():
    writes = []
    f = jst.function(lambda x: x.mul_(2) if writes else 2 * x)
    f(jnp.ones(2)).block_until_ready()
    writes.append(True)
    with pytest.raises(FAILURE, match="changed an argument in place"):
        f(jnp.ones(2)).block_until_ready()


STATE = torch.zeros(2)


@pytest.mark.parametrize(
    "impure",
    [
        lambda x: x + torch.randn(2),
        lambda x: torch.nn.functional.dropout(x),
        lambda x: x + STATE.add_(1),
        lambda x: x + STATE.data[0].add_(x[0]),
        lambda x: torch.nn.functional.batch_norm(x.expand(3, 2), STATE, STATE + 1, training=True)[
            0
        ],
    ],
)
def test_a_function_that_is_not_pure_is_refused(impure):
    x = jnp.ones(2)
    with pytest.raises(js.Error, match="is not pure"):
        jst.function(impure)(x)
    hidden = jst.function(lambda x: impure(x) if x[0] > 0 else x, result_shape_dtypes=x)
    assert hidden(-x).tolist() == [-1, -1]
    with pytest.raises(FAILURE, match="is not pure"):
        hidden(x).block_until_ready()
    assert not STATE.any()


def counting(kind):
    state = {"tensor": torch.ones(2), "count": 0}

    def f(x):
        state["tensor"], state["count"] = state["tensor"] * 2, state["count"] + 1
        if kind == "filled":
            filled = state["tensor"].clone()
            filled[0] = x[0]
            return filled
        return state["tensor"] if kind == "returned" else x * state[kind]

    return f


@pytest.mark.parametrize(
    "impure",
    [
        *map(counting, ["tensor", "count", "filled", "returned"]),
        lambda x: x * torch.from_numpy(np.random.rand(2)).float(),
        lambda x: x * torch.from_numpy(RNG.random(2)).float(),
        lambda x: x if random.random() < 1 - 1e-9 else -x,
    ],
)
def test_state_outside_pytorch_is_refused(impure):
    with pytest.raises(js.Error, match="is not pure"):
        jst.function(impure)(jnp.ones(2))


def test_state_is_refused_in_a_function_that_needs_values():
    x, impure = jnp.ones(2), counting("count")
    f = jst.function(lambda x: impure(x) if x[0] > 0 else x, result_shape_dtypes=x)
    with pytest.raises(FAILURE, match="is not pure"):
        f(x).block_until_ready()


def test_a_first_call_that_differs_and_fresh_memory_are_not_state():
    checked = []

    @jst.function
    def f(x):
        if not checked:
            checked.append(x.isfinite().shape)
        filled = torch.empty(100)
        filled[:2] = x
        return filled[:2] * torch.from_numpy(np.random.default_rng(0).integers(2, 3, 2))

    assert f(jnp.ones(2)).tolist() == [2, 2]


def test_another_threads_random_numbers_are_not_the_functions():
    done = threading.Event()

    def load():
        while not done.wait(0.001):
            random.random()

    (loader := threading.Thread(target=load)).start()
    try:
        assert jst.function(lambda x: time.sleep(0.05) or x + 1)(1.0) == 2
    finally:
        done.set()
        loader.join()
