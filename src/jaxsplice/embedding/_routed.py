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
from jaxsplice.embedding import _bag_sums, _processes
from jaxsplice.embedding._exchange import FEATURE, KEY_AND_FEATURE, LAST, Round, first_bags, rounds
from jaxsplice.embedding._feature import Digested, Feature
from jaxsplice.embedding._group import Change, Rate, Step, Together
from jaxsplice.embedding._layout import typed_like
from jaxsplice.embedding._library import Handle, library
from jaxsplice.embedding._parts import Division, Padded
from jaxsplice.embedding._shards import Split, under_own_mesh
from jaxsplice.embedding._shares import Share, swap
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

    def digested(self, given: object, array: HostOrDeviceArray) -> Digested:
        return _processes.digested(self.tables[0], given, array)

    def summed(self, feature: Feature, values: jax.Array) -> jax.Array:
        return _bag_sums.summed(self.tables[0], Feature(feature.words, feature.offsets), values)

    def repeated(self, feature: Feature, values: jax.Array) -> jax.Array:
        return _bag_sums.repeated(self.tables[0], Feature(feature.words, feature.offsets), values)

    @js.jit
    def read(self, features: Sequence[Feature], lanes: HostOrDeviceArray) -> list[jax.Array]:
        features = [dataclasses.replace(each, words=each.words | lanes) for each in features]
        divisions, padded, specs = self._divide(features)

        def body(own: Routed, features: Sequence[Padded]) -> list[jax.Array]:
            sums: dict[int, jax.Array] = {}
            for some in _by_width(features):
                shares = [divisions[f].share(features[f]) for f in some]
                sums |= zip(some, own._sums([features[f] for f in some], shares), strict=True)
            return [
                sums[f].reshape(*d.bags.own_shape, features[f].dim) for f, d in enumerate(divisions)
            ]

        results = self._run(body, (padded,), (specs,), [each.bags.spec for each in divisions])
        return [
            typed_like(division.bags.trimmed(rows), each.words, len(each.bag_shape))
            for division, rows, each in zip(divisions, results, features, strict=True)
        ]

    @js.jit
    def accumulate(self, features: Sequence[Feature], cotangents: Sequence[jax.Array]) -> None:
        self._write(Change.ACCUMULATE, features, cotangents, Rate())

    @js.jit
    def weigh(self, feature: Feature, cotangent: jax.Array) -> jax.Array:
        def dots(own: Routed, feature: Padded, now: Round, cotangent: jax.Array) -> jax.Array:
            rows, bags = own._fetch(now.entries, [feature]), cotangent.reshape(-1, feature.dim)
            return (rows[now.places] * bags[now.ids.bags]).sum(-1)

        return self._for_each_id(dots, feature, cotangent)

    @js.jit
    def contains(self, ids: Feature) -> jax.Array:
        def found(own: Routed, feature: Padded, now: Round) -> jax.Array:
            requests = swap(now.entries[:, KEY_AND_FEATURE], own._axis)
            _, answers = own._first.serve(own._handles, requests, owners=(0,), width=0)
            return swap(answers.astype(np.float32), own._axis)[now.places]

        return self._for_each_id(found, ids) > 0

    @under_own_mesh
    @js.jit(static_argnums=1)
    def write(
        self, change: Change, ids: Feature, rows: HostOrDeviceArray | None, rate: Rate
    ) -> None:
        rows = np.zeros((*ids.bag_shape, 0), np.float32) if rows is None else rows

        def write(own: Routed, ids: Feature, rows: HostOrDeviceArray, rate: Rate) -> None:
            own._write(change, [dataclasses.replace(ids, dim=rows.shape[-1])], [rows], rate)

        if change is not Change.APPLY_GRADIENTS:
            return write(self, ids, rows, rate)
        # A custom rule misses a vmap that batches nothing, and that one must count each lane too.
        ids = dataclasses.replace(ids, words=ids.words | self.every_lane([ids.words]))
        return _once_for_each_rate(write)(self, ids, rows, rate)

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

    def _divide(
        self, features: Sequence[Feature]
    ) -> tuple[list[Division], list[Padded], list[Padded]]:
        """How each feature is divided, its padded arrays, and their specs."""
        _processes.compare(self.tables[0], [digest for f in features for digest in f.digests])
        divisions = [Division.of(self.tables[0], each) for each in features]
        padded = list(map(Division.padded, divisions, features))
        return divisions, padded, list(map(Division.specs, divisions, padded))

    def _for_each_id(
        self, answer: Callable[..., jax.Array], feature: Feature, *rows: jax.Array
    ) -> jax.Array:
        """A number for each id: `answer(self, feature, round, *rows)` in the round of its key."""
        unweighted = dataclasses.replace(feature, weights=None)  # Weight 0 has a gradient too.
        (division,), (padded,), (specs,) = self._divide([unweighted])

        def body(own: Routed, feature: Padded, rows: list[jax.Array]) -> jax.Array:
            share = division.share(feature)

            def one_round(now: Round, tally: jax.Array) -> jax.Array:
                values = jnp.where(now.places < 0, 0, answer(own, feature, now, *rows))
                return share.add(tally, now.number, values)

            tally = rounds([share], own._axis, one_round, share.zeros())
            return share.total(tally).reshape(feature.words.shape[:-1])

        arguments = padded, [division.bags.padded(each) for each in rows]
        numbers = self._run(body, arguments, (specs, division.bags.spec), division.ids.spec)
        return typed_like(division.ids.trimmed(numbers), feature.words, feature.words.ndim - 1)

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
        divisions, padded, specs = self._divide(features)
        owners, lengths = tuple(f.table for f in features), tuple(f.length for f in features)

        def body(own: Routed, features: list[Padded], rows: list[jax.Array], rate: Rate) -> None:
            shard, handles = own._first, own._handles
            shard.open_inbox(handles, 0, owners=owners, lengths=lengths, change=int(change))
            for some in _by_width(features):
                shares = [divisions[f].share(features[f]) for f in some]
                flat = (
                    rows[f].reshape(s.size, features[f].dim)
                    for f, s in zip(some, shares, strict=True)
                )
                own._send(change, tuple(owners[f] for f in some), shares, jnp.concatenate([*flat]))
            shard.prepare_commit(handles, 0, change=int(change))
            shard.commit(handles, 0, rate.value, rate.scheduled, change=int(change))
            if change in (Change.APPLY_GRADIENTS, Change.INSERT):
                own._evict()

        rows = [each.bags.padded(own) for each, own in zip(divisions, rows, strict=True)]
        self._run(body, (padded, rows, rate), (specs, [each.bags.spec for each in divisions], P()))

    # The rest is for use inside the shard_map.

    @property
    def _axis(self) -> str:
        return self.tables[0].axis

    def _sums(self, features: Sequence[Feature], shares: Sequence[Share]) -> list[jax.Array]:
        """The sums of this device's bags, for features of one width."""

        def one_round(now: Round, sums: jax.Array) -> jax.Array:
            rows = self._fetch(now.entries, features)
            return library().add_rows(sums, now.ids.bags, rows, now.places, now.ids.weights)

        *starts, end = first_bags(shares)
        sums = rounds(shares, self._axis, one_round, jnp.zeros((end, features[0].dim), np.float32))
        return jnp.split(sums, starts[1:])

    def _fetch(self, entries: jax.Array, features: Sequence[Feature]) -> jax.Array:
        """Asks the shards for the row of each entry, and answers what they ask."""
        requests = swap(entries[:, KEY_AND_FEATURE], self._axis)
        owners, dim = tuple(each.table for each in features), features[0].dim
        rows, found = self._first.serve(self._handles, requests, owners=owners, width=dim)
        for index, each in enumerate(features):
            if each.default is not None:
                unseen = ~found & (requests[:, FEATURE] == index)
                rows = jnp.where(unseen[:, None], each.default[None], rows)
        return swap(rows, self._axis)

    def _send(
        self, change: Change, owners: tuple[int, ...], shares: Sequence[Share], bags: jax.Array
    ) -> None:
        """Sends each distinct key to its inbox, with its last row or its summed gradient."""
        lengths = tuple(share.length for share in shares)

        def one_round(now: Round, _: None) -> None:
            ids, last = now.ids, now.entries[:, LAST].astype(np.int32)
            rows = jnp.zeros((len(last), bags.shape[1]), np.float32)
            if change is Change.INSERT:
                rows = bags[ids.bags[last]]
            elif change is not Change.ERASE:
                rows = library().add_rows(rows, now.places, bags, ids.bags, ids.weights)
            entries = jnp.column_stack(
                [now.entries[:, :LAST], ids.positions[last].astype(np.uint32)]
            )
            received = swap(entries, self._axis), swap(rows, self._axis)
            self._first.receive(self._handles, *received, owners=owners, lengths=lengths)

        rounds(shares, self._axis, one_round, None)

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
        if not size:
            return None, None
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
