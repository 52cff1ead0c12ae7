"""One object for each device of a mesh axis."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from resources import PythonStore, pushed
from sharding.meshes import FOUR, KINDS, assert_close, make_mesh, put, random, run

import jaxsplice as js

P = jax.P


def _push_and_peek(stores, x):
    jax.lax.scan(lambda _, value: (None, stores.push(value)), None, x)
    return stores.peek()[None]


@pytest.mark.parametrize("check_vma", [True, False])
def test_each_device_has_its_own_object(Store, jit, check_vma):
    mesh = make_mesh(order=[3, 1, 0, 2], x=4)
    step = jit(
        jax.shard_map(
            _push_and_peek, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"), check_vma=check_vma
        )
    )
    stores, others = Store.per_device(mesh, "x"), Store.per_device(mesh, "x", dim=2)
    x = np.arange(8, dtype=np.int32)
    step(stores, x)
    assert step(others, x).tolist() == [pushed(*row) for row in x.reshape(mesh.size, -1)]
    assert step(stores, x).tolist() == [pushed(*row, *row) for row in x.reshape(mesh.size, -1)]


@pytest.mark.several_devices
def test_calls_share_only_their_status_and_unwrap_in_order():
    mesh = make_mesh(x=4)
    stores = PythonStore.per_device(mesh, "x", 3)
    push = jax.shard_map(lambda x: stores.push(x[0]), mesh=mesh, in_specs=P("x"), out_specs=None)
    _, collectives = run(push, jnp.arange(mesh.size))
    assert collectives == {"all-reduce"}
    found = [(each.dim, each.state) for each in stores.unwrap()]
    assert found == [(3, i + 1) for i in range(mesh.size)]
    assert repr(stores) == "<PythonStore(dim=3, per 'x')>"


def test_without_jit_and_under_pmap():
    mesh = make_mesh(x=4)
    stores = PythonStore.per_device(mesh, "x")
    jax.shard_map(lambda x: stores.push(x[0]), mesh=mesh, in_specs=P("x"), out_specs=None)(
        jnp.arange(mesh.size)
    )
    jax.pmap(stores.push, "x")(jnp.arange(mesh.size))
    assert [each.state for each in stores.unwrap()] == [pushed(i, i) for i in range(mesh.size)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.several_devices
def test_a_backward_rule_writes_to_its_own_object(Store, kind, check_vma):
    mesh = make_mesh(kind, x=2)
    stores = Store.per_device(mesh, "x")
    lookup = jax.shard_map(
        stores.lookup, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"), check_vma=check_vma
    )
    ids, weights = put(mesh, np.array([0, 1, 0, 2], np.int32), "x"), random(4, 2)
    with jax.set_mesh(mesh):
        jax.jit(jax.grad(lambda anchor, ids: (lookup(ids, anchor) * weights).sum()))(0.0, ids)
        assert_close(jax.jit(lookup)(ids, jnp.zeros(())), -0.1 * weights)


def _on_two_axes(mesh, spec, **options):
    function = jax.shard_map(
        _push_and_peek, mesh=mesh, in_specs=(P(), spec), out_specs=spec, **options
    )
    return lambda stores: jax.jit(function)(stores, put(mesh, np.arange(4, dtype=np.int32), *spec))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.several_devices(4)
def test_devices_that_share_an_object_write_once(Store, kind):
    mesh = make_mesh(kind, x=2, y=2)
    found = _on_two_axes(mesh, P("y"))(Store.per_device(mesh, "y"))
    expected = [[pushed(0, 1)], [pushed(2, 3)]]
    assert [shard.data.tolist() for shard in found.addressable_shards] == expected * 2


@pytest.mark.several_devices
def test_devices_that_share_an_object_must_write_the_same():
    mesh = make_mesh(x=2, y=2)
    stores = PythonStore.per_device(mesh, "y")
    with pytest.raises(js.Error, match=r"along 'x' share.*differ.*per_device\(mesh, \('y', 'x'\)"):
        _on_two_axes(mesh, P(("x", "y")))(stores)
    with pytest.raises(js.Error, match="check_vma=True"):
        _on_two_axes(mesh, P("y"), check_vma=False)(stores)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", [pytest.param((2, 2), marks=FOUR), (1, 2), (2, 1)])
@pytest.mark.several_devices
def test_a_shard_map_over_its_axis_alone(kind, sizes):
    mesh = make_mesh(kind, x=sizes[0], y=sizes[1])
    function, stores = (
        _on_two_axes(mesh, P("y"), axis_names={"y"}),
        PythonStore.per_device(mesh, "y"),
    )
    if sizes == (2, 2) and jax.__version_info__ < (0, 11):
        with pytest.raises(js.Error, match="Leave out axis_names="):
            function(stores)
    else:
        rows = np.arange(4).reshape(sizes[1], -1)
        assert function(stores).tolist() == [pushed(*row) for row in rows]


@pytest.mark.several_devices(4)
def test_a_tuple_of_axes():
    mesh = make_mesh(x=2, y=2)
    stores = PythonStore.per_device(mesh, ("y", "x"))
    push = jax.shard_map(
        lambda x: stores.push(x[0]), mesh=mesh, in_specs=P(("y", "x")), out_specs=None
    )
    jax.jit(push)(jnp.arange(4))
    assert [each.state for each in stores.unwrap()] == [1, 2, 3, 4]


@pytest.mark.several_devices(4)
def test_use_away_from_its_axis_is_refused():
    stores = PythonStore.per_device(make_mesh(x=4), "x")
    for peek in (stores.peek, jax.jit(stores.peek)):
        with pytest.raises(js.Error, match=r"inside a jax.shard_map over \{'x': 4\}, not outside"):
            peek()
    for mesh in (make_mesh(x=2), make_mesh(y=4)):
        with pytest.raises(js.Error, match="not inside one over"):
            jax.shard_map(stores.peek, mesh=mesh, in_specs=(), out_specs=P())()


@pytest.mark.parametrize("axis", ["z", (), ("x", "x"), None])
def test_the_axis_must_be_in_the_mesh(axis):
    with pytest.raises(js.SignatureError, match=r"names axes of the mesh, from \('x',\)"):
        PythonStore.per_device(make_mesh(x=2), axis)
    with pytest.raises(js.SignatureError, match="a mesh with devices"):
        PythonStore.per_device(axis, "x")


@js.resource
class Counted:
    def __init__(self, live, limit=99):
        if len(live) == limit:
            raise MemoryError
        self.live = live
        live.append(self)

    @js.method("(x: f32) -> f32", const=True)
    def copy(self, x):
        return x

    def close(self):
        self.live.remove(self)


Counted.copy.defvjp(lambda each, x: (each.copy(x), each), lambda each, g: (each.copy(g),))


def test_close_and_a_failed_constructor_free_every_object():
    mesh, live = make_mesh(x=4), []
    with Counted.per_device(mesh, "x", live) as counted:
        assert len(live) == mesh.size
    assert not live
    with pytest.raises(js.Error, match="closed"):
        jax.shard_map(counted.copy, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(jnp.ones(4))
    with pytest.raises(MemoryError):
        Counted.per_device(mesh, "x", live, limit=mesh.size // 2)
    assert not live


def test_objects_live_as_long_as_a_residual_names_them():
    mesh, live = make_mesh(x=4), []
    copy = jax.jit(jax.shard_map(Counted.copy, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x")))

    def start(counted):
        return jax.vjp(lambda x: copy(counted, x), jnp.ones(4))[1]

    pullback = start(jax.jit(lambda each: each)(Counted.per_device(mesh, "x", live)))
    gc.collect()
    js.sync()
    assert len(live) == mesh.size
    assert_close(pullback(random(4)), random(4))
    del pullback
    gc.collect()
    js.sync()
    assert not live
