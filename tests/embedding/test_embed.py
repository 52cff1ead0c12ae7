"""`embed` and `step` under transformations, against the same loss on a dense array."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsplice as js
from jaxsplice import embedding

KERNEL_FAILURE = (jax.errors.JaxRuntimeError, ValueError)
ALL = np.arange(7, dtype=np.int32)
IDS = np.array([[0, 1, 1], [2, 0, 3], [4, 4, 5], [1, 6, 6]], np.int32)
WEIGHTS = np.array([[1, 2, 0.5], [0.5, 1, 0], [0, 0, 0], [3, 0, 0]], np.float32)
W = np.array([0.5, -1.0], np.float32)


def new_table():
    # Adagrad is not linear, so two steps differ from one step with the summed gradient.
    options = {"initializer": embedding.Normal(1.0), "key_dtype": "int32"}
    return embedding.Table(2, optimizer=embedding.Adagrad(0.5, 1.0, 0.0), **options)


def adagrad(rows, gradient, sums=1.0):
    sums = sums + gradient**2
    return rows - 0.5 * gradient / np.sqrt(sums), sums


def plain(embed, w):
    return jnp.sin(embed(IDS, w) @ w).sum()


def scanned(embed, w):
    return jax.lax.scan(lambda c, ids: (jnp.sin(c + (embed(ids, w) @ w).sum()), None), 0.0, IDS)[0]


def invariant(embed, w):
    return jax.lax.scan(lambda c, _: (c + plain(embed, w), None), 0.0, length=3)[0]


def mapped(embed, w):
    return jax.vmap(lambda ids: jnp.sin(embed(ids, w) @ w))(IDS).sum()


LOSSES = {
    "plain": plain,
    "two lookups": lambda embed, w: (embed(IDS[0], w) * embed(IDS[1], w) @ w).sum(),
    "only the anchor": lambda embed, w: (embed(IDS, w) ** 2).sum(),
    "inner jit": lambda embed, w: jax.jit(lambda w: (embed(IDS, w) ** 2).sum())(w),
    "scan": scanned,
    "invariant scan": invariant,
    "checkpoint": lambda embed, w: jax.checkpoint(lambda w: plain(embed, w))(w),
    "checkpoint of scan": lambda embed, w: jax.checkpoint(lambda w: invariant(embed, w))(w),
    "vmap": mapped,
    "vmap of the anchor": lambda embed, w: jax.vmap(lambda s: plain(embed, s * w))(W).sum(),
    "vmap of neither": lambda embed, w: jax.vmap(lambda s: s * plain(embed, w))(W).sum(),
    "vmap of jit": lambda embed, w: jax.vmap(jax.jit(lambda s: s * mapped(embed, w)))(W).sum(),
    "cond": lambda embed, w: jax.lax.cond(w[0] > 0, lambda: plain(embed, w), lambda: w[1]),
}


@pytest.mark.parametrize(
    ("name", "jit"),
    [(name, js.jit) for name in LOSSES]
    + [(name, jax.jit) for name in ("two lookups", "invariant scan", "checkpoint", "vmap")]
    + [(name, lambda f: f) for name in ("plain", "checkpoint", "vmap")],
)
def test_a_step_applies_the_summed_gradient_once(name, jit):
    loss, table = LOSSES[name], new_table()
    rows = table.lookup(ALL)

    @jit
    def train(table, w):
        gradient = jax.grad(lambda w: loss(table.embed, w))(w)
        table.step()
        return gradient

    dense = jax.jit(jax.grad(lambda rows, w: loss(lambda ids, _: rows[ids], w), (0, 1)))
    of_rows, of_w = dense(rows, W)
    np.testing.assert_allclose(train(table, W), of_w, atol=1e-5)
    np.testing.assert_allclose(table.lookup(ALL), adagrad(rows, of_rows)[0], atol=1e-5)


@pytest.mark.parametrize("jit", [jax.jit, js.jit])
def test_whole_steps_run_inside_scan(jit):
    table = new_table()
    rows, sums = table.lookup(ALL), 1.0

    def train(table, _):
        jax.grad(lambda w: plain(table.embed, w))(W)
        table.step()
        return table, None

    table, _ = jit(lambda table: jax.lax.scan(train, table, length=3))(table)
    for _ in range(3):
        rows, sums = adagrad(rows, jax.grad(lambda r: plain(lambda i, _: r[i], W))(rows), sums)
    np.testing.assert_allclose(table.lookup(ALL), rows, atol=1e-5)


def test_micro_batches_equal_one_batch_bit_for_bit():
    whole, parts = new_table(), new_table()
    gradients = np.random.default_rng(0).normal(size=(*IDS.shape, 2)).astype(np.float32)
    whole.apply_gradients(IDS, gradients)
    backward = js.jit(jax.grad(lambda w, ids, g: (parts.embed(ids, w) * g).sum()))
    for ids, gradient in zip(IDS, gradients, strict=True):
        assert not backward(W, ids, gradient).any()
    assert parts.size() == 0
    parts.step()
    np.testing.assert_equal(parts.export(), whole.export())


def test_a_table_is_a_field_of_an_equinox_model():
    class Model(eqx.Module):
        table: embedding.Table
        w: jax.Array

    @eqx.filter_jit
    def train(model):
        eqx.filter_grad(lambda model: plain(model.table.embed, model.w))(model)
        model.table.step()
        return model

    assert train(Model(new_table(), jnp.asarray(W))).table.size() == len(ALL)


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit, js.jit])
def test_a_step_without_a_backward_pass_explains_the_anchor(jit):
    table = new_table()

    def train(w):
        gradient = jax.grad(lambda w: (table.embed(IDS, 1.0) @ w).sum())(w)
        table.step()
        return gradient

    with pytest.raises(KERNEL_FAILURE, match=r"no backward pass.*anchor"):
        jax.block_until_ready(jit(train)(W))
        js.sync()
    try:
        js.sync()
    except KERNEL_FAILURE as error:  # The failure may be reported by the result and again here.
        assert "no backward pass" in str(error)
    assert table.size() == 0


@pytest.mark.parametrize(("shape", "pool"), [((0,), None), ((0, 3), "sum"), ((2, 0), "mean")])
def test_an_empty_batch_is_a_backward_pass(shape, pool):
    table = new_table()
    loss = jax.value_and_grad(lambda w: table.embed(np.zeros(shape, int), w, pool=pool).sum())
    assert loss(W)[0] == 0
    table.step()
    js.sync()
    assert table.size() == 0


def dense_pool(rows, weights, pool):
    total = weights.sum(-1, keepdims=True)
    if pool == "mean":
        weights = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))
    return (rows[IDS] * weights[..., None]).sum(-2)


@pytest.mark.parametrize("pool", ["sum", "mean"])
@pytest.mark.parametrize("batched", [False, True])
def test_pooling_and_its_gradients(pool, batched):
    table = new_table()
    table.insert([1, 2], [[1, 2], [3, 4]])
    rows = table.lookup(ALL)
    np.testing.assert_allclose(
        table.lookup(IDS, pool=pool), dense_pool(rows, np.ones(IDS.shape), pool), atol=1e-6
    )

    def loss(w, weights):
        def embed(ids, weights):
            return table.embed(ids, w, pool=pool, weights=weights)

        return jnp.sin((jax.vmap(embed) if batched else embed)(IDS, weights)).sum()

    dense = jax.value_and_grad(lambda r, x: jnp.sin(dense_pool(r, x, pool)).sum(), (0, 1))
    expected, (of_rows, of_weights) = jax.jit(dense)(rows, WEIGHTS)
    value, (_, got) = js.jit(jax.value_and_grad(loss, (0, 1)))(W, WEIGHTS)
    table.step()
    np.testing.assert_allclose(value, expected, atol=1e-5)
    np.testing.assert_allclose(got, of_weights, atol=1e-5)
    np.testing.assert_allclose(table.lookup(ALL), adagrad(rows, of_rows)[0], atol=1e-5)
    assert table.export()[0].tolist() == [0, 1, 2]  # Padding makes no rows.


def test_padding_is_not_read():
    table = new_table()
    table.insert([1, 2], [[1, 2], [np.nan, np.inf]])
    np.testing.assert_array_equal(table.lookup([1, 2], pool="sum", weights=[2, 0]), [2, 4])


def test_pooling_never_builds_the_unpooled_rows():
    table = embedding.Table(64, key_dtype="int32")
    ids = np.zeros((32, 100), np.int32)
    loss = jax.grad(lambda w, ids, x: (table.embed(ids, w, pool="mean", weights=x) ** 2).sum(), 2)
    memory = jax.jit(loss).lower(W, ids, np.ones(ids.shape, np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < ids.size * 64 * 4 / 8


def test_a_weight_gradient_from_changed_rows_is_refused():
    table = new_table()
    pooled, pullback = jax.vjp(lambda x: table.lookup(IDS, pool="sum", weights=x), WEIGHTS)
    np.testing.assert_allclose(pullback(np.ones_like(pooled))[0], table.lookup(IDS).sum(-1), 1e-6)
    table.insert([1], [[1, 2]])
    with pytest.raises(KERNEL_FAILURE, match="written between the forward and the backward pass"):
        js.sync()
        pullback(np.ones_like(pooled))
        js.sync()


def test_a_second_derivative_is_refused_with_advice_that_works():
    table, ids = embedding.Table(2, key_dtype="int32"), np.int32([[1, 2]])
    weights, rows = np.float32([[0.5, 2]]), np.asarray(table.lookup(ids))

    def twice(loss):
        return jax.grad(lambda w: jax.grad(loss)(w).sum())(weights)

    def by_hand(rows):
        return lambda w: jnp.sin(100 * (w[..., None] * rows()).sum(1)).sum()

    for loss in (
        lambda w: jnp.sin(table.lookup(ids, pool="sum", weights=w)).sum(),
        lambda w: jnp.sin(w.sum() * table.embed(ids, w)).sum(),
    ):
        with pytest.raises(js.Error, match="no second derivative"):
            twice(loss)
    expected = twice(by_hand(lambda: rows))
    np.testing.assert_allclose(twice(by_hand(lambda: table.lookup(ids))), expected, rtol=1e-5)


def in_a_scan(f):
    return lambda x: jax.lax.map(f, x[None])[0]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, in_a_scan])
def test_an_enclosing_derivative_of_the_rows_is_refused_and_not_lost(wrap):
    table, ids = embedding.Table(2, key_dtype="int32"), np.int32([1, 2])

    # No cotangent of the inner derivative depends on the anchor, so only the rows can notice.
    def value(anchor):
        return jax.value_and_grad(wrap(lambda p: table.embed(ids, p).sum()))(anchor)[0]

    def slope(default):
        read = wrap(lambda w: table.lookup(ids, pool="sum", weights=w, default=default).sum())
        return jax.grad(read)(jnp.ones(2)).sum()

    for loss in (value, slope):
        with pytest.raises(js.Error, match=r"no second derivative|no derivative in 'default'"):
            jax.grad(wrap(loss))(jnp.ones(2))


def test_a_gradient_penalty_in_another_input_trains_the_rows():
    table, ids = embedding.Table(2, key_dtype="int32", optimizer=embedding.SGD(1.0)), np.int32([1])
    table.insert(ids, np.float32([[1, 2]]))

    def penalty(anchor):
        return jax.grad(lambda x: (table.embed(ids, anchor) * x**3).sum())(1.0)

    jax.grad(penalty)(0.0)
    table.step()
    assert table.lookup(ids).tolist() == [[1 - 3, 2 - 3]]


def test_a_cond_whose_lanes_differ_refuses_embed_by_its_name():
    table, ids = embedding.Table(2, key_dtype="int32"), np.int32([1])

    def read(x):
        return jax.lax.cond(x > 0, lambda: table.embed(ids, x).sum(), lambda: x)

    with pytest.raises(js.Error, match=r"^Table\.embed is inside a cond"):
        jax.vmap(read)(jnp.ones(2))
