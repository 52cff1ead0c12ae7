"""Calls on tables that are sharded alike. Each is a shard_map, with an exchange for each width."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxsplice as js
from jaxsplice.embedding._exchange import FEATURE, KEY_AND_FEATURE, LAST, Exchange, Part
from jaxsplice.embedding._feature import Feature
from jaxsplice.embedding._group import Change, Rate, Step, Together
from jaxsplice.embedding._layout import typed_like
from jaxsplice.embedding._library import Handle, library
from jaxsplice.embedding._parts import Division
from jaxsplice.embedding._shards import Split, under_own_mesh
from jaxsplice.embedding._types import HostOrDeviceArray

_T = TypeVar("_T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routed(Together):
    """The tables of a call that share a mesh and an axis. Its methods are those of `Direct`."""

    tables: tuple[Split, ...]

    @property
    def mesh(self) -> Mesh:
        return self.tables[0].mesh

    @js.jit
    def read(self, features: Sequence[Feature], lanes: HostOrDeviceArray) -> list[jax.Array]:
        features = [dataclasses.replace(each, words=each.words | lanes) for each in features]
        divisions, specs = self._divide(features)

        def body(own: Routed, features: Sequence[Feature]) -> list[jax.Array]:
            results: dict[int, jax.Array] = {}
            for some in _by_width(features):
                parts = [divisions[f].part(features[f]) for f in some]
                sums = own._sums([features[f] for f in some], parts)
                results |= {f: divisions[f].joined_rows(x) for f, x in zip(some, sums, strict=True)}
            return [results[f] for f in range(len(features))]

        results = self._run(body, (features,), (specs,), [each.rows_spec for each in divisions])
        pairs = zip(results, features, strict=True)
        return [typed_like(rows, each.words, len(each.bag_shape)) for rows, each in pairs]

    @js.jit
    def accumulate(self, features: Sequence[Feature], cotangents: Sequence[jax.Array]) -> None:
        self._write(Change.ACCUMULATE, features, cotangents, Rate())

    @js.jit
    def weigh(self, feature: Feature, cotangent: jax.Array) -> jax.Array:
        (division,), (specs,) = self._divide([feature])

        def body(own: Routed, feature: Feature, cotangent: jax.Array) -> jax.Array:
            exchange = Exchange([division.part(feature)], division.axis, weightless=True)
            bags = division.own_rows(cotangent)

            def one_round(entries: jax.Array, places: jax.Array, dots: jax.Array) -> jax.Array:
                rows = own._fetch(exchange, entries, [feature])
                return jnp.where(places < 0, dots, (rows[places] * bags[exchange.bags]).sum(-1))

            dots = jnp.zeros(len(exchange.bags), np.float32)
            return division.joined_ids(exchange.rounds(one_round, dots) if len(bags) else dots)

        dots = self._run(body, (feature, cotangent), (specs, division.rows_spec), division.ids_spec)
        return typed_like(dots, feature.words, dots.ndim)

    @js.jit
    def contains(self, words: HostOrDeviceArray) -> jax.Array:
        feature = Feature(words)
        (division,), specs = self._divide([feature])

        def body(own: Routed, feature: Feature) -> jax.Array:
            exchange = Exchange([division.part(feature)], division.axis)

            def one_round(entries: jax.Array, places: jax.Array, found: jax.Array) -> jax.Array:
                requests = exchange.swap(entries[:, KEY_AND_FEATURE])
                _, answers = own._first.serve(own._handles, requests, owners=(0,), width=0)
                return jnp.where(places < 0, found, exchange.swap(answers.astype(np.int32))[places])

            found = exchange.rounds(one_round, jnp.zeros(len(exchange.bags), np.int32))
            return division.joined_ids(found) > 0

        found = self._run(body, (feature,), tuple(specs), division.ids_spec)
        return typed_like(found, words, found.ndim)

    @under_own_mesh
    @js.jit(static_argnums=1)
    def write(
        self, change: Change, words: HostOrDeviceArray, rows: HostOrDeviceArray | None, rate: Rate
    ) -> None:
        rows = np.zeros((*words.shape[:-1], 0), np.float32) if rows is None else rows

        def write(
            own: Routed, words: HostOrDeviceArray, rows: HostOrDeviceArray, rate: Rate
        ) -> None:
            own._write(change, [Feature(words, dim=rows.shape[-1])], [rows], rate)

        if change is not Change.APPLY_GRADIENTS:
            return write(self, words, rows, rate)
        # A custom rule misses a vmap that batches nothing, and that one must count each lane too.
        return _once_for_each_rate(write)(self, words | self.every_lane(), rows, rate)

    @under_own_mesh
    @js.jit
    def prepare_step(self, step: Step) -> None:
        self._run(lambda own, skip: own._first.prepare_step(own._handles, skip), (step.skip,))

    @under_own_mesh
    @js.jit
    def step(self, step: Step) -> None:
        def body(own: Routed, step: Step) -> None:
            rate, handles = step.rate, own._handles
            own._first.prepare_step(handles, step.skip)
            own._first.step(handles, rate.value, rate.scheduled, step.scale, step.skip)
            own._evict()

        self._run(body, (step,))

    @under_own_mesh
    @js.jit
    def zero_grad(self) -> None:
        self._run(lambda own: own._first.zero_grad(own._handles), ())

    @js.jit
    def gradient_norm(self) -> jax.Array:
        def body(own: Routed) -> jax.Array:
            norm = own._first.gradient_norm(own._handles)
            return norm_of(jax.lax.all_gather(norm, own._axis, to="invarying"))

        return self._run(body, (), out_specs=P())

    def _divide(self, features: Sequence[Feature]) -> tuple[list[Division], list[Feature]]:
        divisions = [Division.of(self.tables[0], each) for each in features]
        return divisions, list(map(Division.specs, divisions, features))

    def _run(
        self,
        body: Callable[..., _T],
        arguments: tuple[object, ...],
        in_specs: tuple[object, ...] | None = None,
        out_specs: object = None,
    ) -> _T:
        """Runs `body(self, *arguments)` on every device. By default, with whole arguments."""
        specs = (P(), *(in_specs or (P(),) * len(arguments)))
        return self.tables[0].on_devices(body, (self, *arguments), specs, out_specs)

    def _write(
        self,
        change: Change,
        features: Sequence[Feature],
        rows: Sequence[HostOrDeviceArray],
        rate: Rate,
    ) -> None:
        """Fills each shard's inbox, and writes from it once every shard has the memory for that."""
        divisions, specs = self._divide(features)
        owners, lengths = tuple(f.table for f in features), tuple(f.length for f in features)

        def body(own: Routed, features: list[Feature], rows: list[jax.Array], rate: Rate) -> None:
            shard, handles = own._first, own._handles
            shard.open_inbox(handles, 0, owners=owners, lengths=lengths, change=int(change))
            for some in _by_width(features):
                parts = [divisions[f].part(features[f]) for f in some]
                bags = jnp.concatenate([divisions[f].own_rows(rows[f]) for f in some])
                own._send(change, tuple(owners[f] for f in some), parts, bags)
            shard.prepare_commit(handles, 0, change=int(change))
            shard.commit(handles, 0, rate.value, rate.scheduled, change=int(change))
            if change in (Change.APPLY_GRADIENTS, Change.INSERT):
                own._evict()

        in_specs = (specs, [each.rows_spec for each in divisions], P())
        self._run(body, (list(features), list(rows), rate), in_specs)

    # The rest is for use inside the shard_map.

    @property
    def _axis(self) -> str:
        return self.tables[0].axis

    def _sums(self, features: Sequence[Feature], parts: Sequence[Part]) -> list[jax.Array]:
        """The sums of this device's bags, for features of one width."""
        exchange = Exchange(parts, self._axis)

        def one_round(entries: jax.Array, places: jax.Array, sums: jax.Array) -> jax.Array:
            rows = self._fetch(exchange, entries, features)
            return library().add_rows(sums, exchange.bags, rows, places, exchange.weights)

        *starts, end = exchange.starts
        sums = exchange.rounds(one_round, jnp.zeros((end, features[0].dim), np.float32))
        return jnp.split(sums, starts[1:])

    def _fetch(
        self, exchange: Exchange, entries: jax.Array, features: Sequence[Feature]
    ) -> jax.Array:
        """Asks the shards for the row of each entry, and answers what they ask."""
        requests = exchange.swap(entries[:, KEY_AND_FEATURE])
        owners, dim = tuple(each.table for each in features), features[0].dim
        rows, found = self._first.serve(self._handles, requests, owners=owners, width=dim)
        for index, each in enumerate(features):
            if each.default is not None:
                unseen = ~found & (requests[:, FEATURE] == index)
                rows = jnp.where(unseen[:, None], each.default[None], rows)
        return exchange.swap(rows)

    def _send(
        self, change: Change, owners: tuple[int, ...], parts: Sequence[Part], bags: jax.Array
    ) -> None:
        """Sends each distinct key to its inbox, with its last row or its summed gradient."""
        exchange, lengths = Exchange(parts, self._axis), tuple(part.length for part in parts)

        def one_round(entries: jax.Array, places: jax.Array, _: None) -> None:
            rows = jnp.zeros((len(entries), bags.shape[1]), np.float32)
            if change is Change.INSERT:
                rows = bags[exchange.bags[entries[:, LAST].astype(np.int32) - parts[0].first]]
            elif change is not Change.ERASE:
                rows = library().add_rows(rows, places, bags, exchange.bags, exchange.weights)
            received = exchange.swap(entries), exchange.swap(rows)
            self._first.receive(self._handles, *received, owners=owners, lengths=lengths)

        exchange.rounds(one_round, None)

    def _evict(self) -> None:
        for table in self.tables:
            if table.bounded:
                _evict(table.handle, table.axis)


def norm_of(norms: jax.Array) -> jax.Array:
    """The norm of some norms, whose squares may not fit in a float."""
    largest = norms.max()
    unit = jnp.where(jnp.isfinite(largest) & (largest > 0), largest, 1)
    return unit * jnp.sqrt(jnp.square(norms / unit).sum())


def _once_for_each_rate(write: Callable[..., None]) -> Callable[..., None]:
    """The lanes of a vmap fill one inbox for one step. If their rates differ, they take turns."""
    wrapped = jax.custom_batching.custom_vmap(write)

    @wrapped.def_vmap
    def _(size: int, batched: Sequence[object], *arguments: object) -> tuple[None, None]:
        if any(jax.tree.leaves(batched[-1])):

            def lane(i: jax.Array) -> None:
                wrapped(*jax.tree.map(lambda has, x: x[i] if has else x, [*batched], [*arguments]))

            jax.lax.map(lane, jnp.arange(size))
        else:
            axes = jax.tree.map(lambda has: 0 if has else None, tuple(batched))
            _once_for_each_rate(jax.vmap(write, axes))(*arguments)
        return None, None

    return wrapped


def _by_width(features: Sequence[Feature]) -> Iterator[list[int]]:
    for dim in dict.fromkeys(each.dim for each in features):
        yield [index for index, each in enumerate(features) if each.dim == dim]


def _evict(shard: Handle, axis: str) -> None:
    """Evicts the keys that a single table would, in as many rounds as that takes."""

    def is_over() -> jax.Array:
        return shard.is_over(jax.lax.all_gather(shard.size(), axis))

    def one_round(_: jax.Array) -> jax.Array:
        shard.choose_offer(0)
        shard.evict(jax.lax.all_gather(shard.offer(), axis), 0)
        return is_over()

    jax.lax.while_loop(lambda over: over, one_round, is_over())
