"""PyTorch modules, beside what PyTorch itself computes."""

import copy
import functools
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import FAILURE
from torch import nn

import jaxsplice as js
from jaxsplice import torch as jst

X = np.random.default_rng(0).normal(size=(5, 3, 4)).astype(np.float32)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 2)

    def forward(self, x):
        return self.lstm(x)[0]


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def reused():
    first, tanh, second = tied()
    norm = nn.BatchNorm1d(3).eval()
    return nn.Sequential(first, norm, tanh, second, norm, first)


def normalised():
    module = nn.Sequential(
        nn.ReLU(inplace=True), nn.Conv1d(3, 3, 2), nn.BatchNorm1d(3), nn.Dropout()
    )
    module(torch.randn(8, 3, 4))
    return module.eval()


MODULES = {
    "normalised": normalised,
    "tied": tied,
    "reused": reused,
    "recurrent": Recurrent,
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
    "batch statistics": lambda: nn.BatchNorm1d(3, track_running_stats=False),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", MODULES)
def test_values_and_gradients_and_the_module_is_untouched(name):
    module = MODULES[name]()
    twin, own = copy.deepcopy(module), list(module.parameters())
    apply, params = jst.module(module)
    x = jnp.array(X)
    step = jax.jit(jax.value_and_grad(lambda p, x: jnp.sum(jnp.sin(apply(p, x))), (0, 1)))
    step(jax.tree.map(lambda each: 2 * each, params), x)
    value, (by_name, of_x) = step(params, x)

    np.testing.assert_array_equal(x, X)
    assert all(a is b and a.grad is None for a, b in zip(module.parameters(), own, strict=True))
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)
    given = torch.tensor(X, requires_grad=True)
    expected = twin(given.clone()).sin().sum()
    expected.backward()
    gradients = {name: each.grad for name, each in twin.named_parameters()}
    assert by_name.keys() == gradients.keys()
    pairs = [(value, expected.detach()), (of_x, given.grad)]
    for found, wanted in pairs + [(by_name[name], gradients[name]) for name in by_name]:
        np.testing.assert_allclose(found, wanted.numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12), ("bfloat16", 0.1)]
)
def test_hessians_in_the_parameters(dtype, tolerance):
    def twin(params, x):
        return jnp.tanh(params["0.weight"] @ x + params["0.bias"])

    def hessian(apply):
        return jax.jit(jax.hessian(lambda p, xs: jax.vmap(apply, (None, 0))(p, xs).sum()))

    with jax.enable_x64(dtype == "float64"):
        module = nn.Sequential(nn.Linear(4, 2), nn.Tanh()).to(getattr(torch, dtype))
        (apply, params), xs = jst.module(module), jnp.asarray(X[0], dtype)
        found, expected = (jax.tree.leaves(hessian(each)(params, xs)) for each in (apply, twin))
    for a, b in zip(found, expected, strict=True):
        assert a.dtype == dtype
        np.testing.assert_allclose(np.float64(a), np.float64(b), atol=tolerance)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.mean()
        return x - self.mean


@pytest.mark.parametrize("make", [nn.Dropout, lambda: nn.BatchNorm1d(3), nn.RReLU, Averaging])
def test_training_mode_is_refused_with_the_cure(make):
    module = make()
    apply, params = jst.module(module)
    with pytest.raises(js.Error, match=r"is not pure.*module\.eval\(\)"):
        apply(params, X)
    apply, params = jst.module(module.eval())
    expected = module(torch.tensor(X)).detach().numpy()
    module.train()(torch.tensor(X))  # The copy does not follow.
    np.testing.assert_allclose(apply(params, X), expected, rtol=1e-6)


def test_params_are_copies():
    module = nn.Linear(64, 64)
    _, params = jst.module(module)
    before = np.array(params["weight"])
    module.weight.data.zero_()
    np.testing.assert_array_equal(params["weight"], before)


@pytest.mark.parametrize("through", ["closure", "list", "view"])
def test_a_parameter_that_params_cannot_replace_is_refused(through):
    class Sly(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))
            self.closure, self.list = lambda: self.weight, [self.weight]
            self.view = self.weight.view(4)

        def forward(self, x):
            if through == "view":
                return x * self.view
            return x * (self.closure() if through == "closure" else self.list[0])

    apply, params = jst.module(Sly())
    for each in (apply, cloudpickle.loads(cloudpickle.dumps(apply))):
        with pytest.raises(js.Error, match="through a closure or a list"):
            each(params, X)


@pytest.mark.parametrize("kind", ["cache", "attribute", "data"])
def test_state_between_calls_is_refused(kind):
    class Remembering(nn.Linear):
        def forward(self, x):
            if kind == "cache":
                return x * self.cache.setdefault("bias", 2 * self.bias)
            if kind == "attribute":
                self.total = self.total + x
            else:
                self.count.data = self.count + 1
            return self.total + self.count

    module = Remembering(4, 4)
    module.cache, module.total, module.count = {}, torch.zeros(()), nn.Buffer(torch.zeros(()))
    apply, params = jst.module(module)
    with pytest.raises(js.Error, match="is not pure"):
        apply(params, X)


def test_attention_takes_additive_masks_and_padding():
    module = nn.TransformerEncoder(MODULES["transformer"](), 2).eval()
    (apply, params), bias = jst.module(module.layers[0]), -torch.rand(3, 3)
    expected = module.layers[0](torch.tensor(X), src_mask=bias).detach()
    np.testing.assert_allclose(apply(params, X, src_mask=bias.numpy()), expected, atol=1e-5)
    (apply, params), padding = jst.module(module), torch.arange(3) > torch.arange(5)[:, None]
    expected = module(torch.tensor(X), src_key_padding_mask=padding).detach()
    found = apply(params, X, src_key_padding_mask=padding.numpy())
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_function_takes_a_module_as_it_is_now():
    module = normalised()
    expected, wrapped = (
        module(torch.tensor(X)).detach(),
        map(jst.function, (module, module.forward)),
    )
    whole, method = wrapped
    module.train()[1].bias.data += 1
    np.testing.assert_allclose([whole(X), method(X)], [expected, expected], atol=1e-6)


def test_stated_results_and_errors_of_the_modules_own():
    class Checked(nn.Linear):
        def forward(self, x):
            if x.isnan().any():
                raise ValueError("not a number")
            return super().forward(x)

    module = Checked(4, 4)
    apply, params = jst.module(module, result_shape_dtypes=lambda params, x: x)
    with pytest.raises(FAILURE, match="ValueError: not a number"):
        apply(params, X * np.nan).block_until_ready()
    np.testing.assert_allclose(apply(params, X), module(torch.tensor(X)).detach().numpy(), 1e-6)


def test_pickling():
    apply, params = jst.module(tied())
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(apply))(params, X), apply(params, X))
    assert len(pickle.dumps(jst.module(nn.Linear(500, 500))[0])) < 10_000  # It has no weights.


def test_mistakes():
    hooked = nn.Linear(4, 2)
    hooked.bias.register_hook(torch.neg)
    apply, params = jst.module(nn.Linear(4, 2))
    for call, message in [
        (lambda: apply(X), r"Write apply\(params"),
        (lambda: apply({"weight": params["weight"]}, X), r"lacks \['bias'\]"),
        (lambda: jst.module(hooked), "'bias' has a hook"),
        (lambda: jst.module(nn.LazyLinear(2)), "lazy parameters"),
        (lambda: jst.module(nn.Linear(4, 2).double()), "jax_enable_x64 is off"),
    ]:
        with pytest.raises(js.Error, match=message):
            call()


@pytest.mark.parametrize("kind", [nn.Buffer, torch.clone])
def test_a_step_counter_is_refused(kind):
    class Stepping(nn.Module):
        def forward(self, x):
            self.step = self.step + 1
            return x * self.step

    module = Stepping()
    module.step = kind(torch.zeros(()))
    for call in (jst.function(module), functools.partial(*jst.module(module))):
        with pytest.raises(js.Error, match="is not pure"):
            call(X)
