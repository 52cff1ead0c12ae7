"""Random programs with state, each run both by JAX and by a plain NumPy model.

A program is a list of nodes `(kind, number, body)`, which pass on an array `x` of small whole
numbers, so that every result is exact. Its last axis has four values, and vmap adds axes in front.
"""

import dataclasses
import functools
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from resources import library, pushed
from support import FAILURE

import jaxsplice as js

READS = ["read", "read", "negate"]
WRITES = ["write", "write", "constant", "tap", "tap", "through"]
NESTS = ["jax.jit", "js.jit", "scan", "cond", "checkpoint", "vmap", "grad", "unused", "while"]
NESTS += ["switch"]
LANES = np.arange(2, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class Place:
    """What encloses a node, which decides what it may be."""

    depth: int = 0
    lanes: int = 0
    grads: int = 0
    only_reads: bool = False
    may_fail: bool = False


def generate(rng, place):
    return [generate_node(rng, place) for _ in range(rng.randint(1, 3 + (place.depth == 0)))]


def generate_node(rng, place):
    number, inner = rng.randrange(100), dataclasses.replace(place, depth=place.depth + 1)
    number |= place.lanes > 0  # An odd one chooses the journal, whose write takes a batch.
    if place.depth == 3 or rng.random() < 0.35 + 0.15 * place.depth:
        kinds = READS + WRITES * (not place.only_reads)
        kinds += ["backward"] * 2 * (place.grads == 1 and not place.only_reads)
        kinds += ["fail"] * 2 * (place.may_fail and not place.only_reads)
        return rng.choice(kinds), number, None
    kinds = NESTS + ["cond by lane", "while by lane"] * (place.lanes > 0)
    kind = rng.choice([each for each in kinds if not (place.grads and "while" in each)])
    inner = dataclasses.replace(
        inner,
        lanes=place.lanes + (kind == "vmap"),
        grads=place.grads + (kind == "grad"),
        only_reads=place.only_reads or "by lane" in kind,
    )
    return kind, number, generate(rng, inner)


class Failed(Exception):
    pass


class Model:
    """Each method gives a node's result, and the function that pulls a cotangent back."""

    def __init__(self):
        self.states, self.log = [0, 0], []

    def run(self, program, x):
        pullbacks = []
        for kind, number, body in program:
            x, pullback = self.node(kind, number, body, x)
            pullbacks.append(pullback)
        return x, lambda g: functools.reduce(lambda g, each: each(g), pullbacks[::-1], g)

    def write(self, which, values):
        for value in np.ravel(values):
            self.states[which] = pushed(value, state=self.states[which])
            self.log += [int(value)] * which

    def node(self, kind, number, body, x):
        which = number % 2
        match kind:
            case "read":
                return (x + self.states[which]) % 64, lambda g: g
            case "negate":
                return -x % 64, lambda g: -g
            case "write":
                self.write(which, x.sum(-1))
            case "constant":
                self.write(which, np.full(x.shape[:-1], number))
            case "tap" | "through":
                self.log.append((number, x.tolist()))
            case "fail":
                raise Failed
            case "backward":
                return x, lambda g: (self.log.append((number, "backward")), g)[1]
            case "scan" | "while":
                return self.run(body * (number % 3), x)
            case "cond":
                return self.run(body * (self.states[which] % 2), x)
            case "switch":
                return self.run(body * (self.states[which] % 3), x)
            case "cond by lane":
                (y, back), on = self.run(body, x), x[..., :1] % 2 == 1
                return np.where(on, y, x), lambda g: np.where(on, back(g), g)
            case "while by lane":
                counts = (x[..., :1] + self.states[which]) % 3
                for step in range(2):
                    x = np.where(step < counts, self.run(body, x)[0], x)
            case "vmap":
                y, back = self.run(body, x[..., None, :] + LANES[:, None])
                return y.sum(-2) % 64, lambda g: back(np.stack([g, g], -2)).sum(-2)
            case "grad":
                y, back = self.run(body, x)
                slope = back(np.ones_like(y))
                return (y + slope) % 64, lambda g: g * slope
            case "unused":
                self.run(body, x)
            case _:
                return self.run(body, x)
        return x, lambda g: g


@js.resource
class Journal:
    """A store that logs its writes among the taps, which shows the order between the two."""

    def __init__(self, log):
        self.log, self.state = log, 0

    @js.method("(x: i32[...])")
    def push(self, x):
        self.state = pushed(*x.flat, state=self.state)
        self.log += x.ravel().tolist()

    @js.method("(x: i32[...])")
    def fail(self, x):
        raise RuntimeError("asked to fail")

    @js.method("() -> i32", const=True)
    def peek(self):
        return self.state


def traced(program, log, stores, x):
    for kind, number, body in program:
        x = traced_node(kind, number, functools.partial(traced, body, log), log, stores, x)
    return x


def traced_node(kind, number, inner, log, stores, x):
    store, body = stores[number % 2], functools.partial(inner, stores)

    def record(value):
        log.append((number, value if isinstance(value, str) else value.tolist()))

    match kind:
        case "read":
            return (x + store.peek()) % 64
        case "negate":
            return -x % 64
        case "write":
            store.push(x.sum().astype(jnp.int32))
        case "constant":
            store.push(number)
        case "tap":
            js.tap(record, x)
        case "through":
            return js.tap(record, x, through=x)
        case "fail":
            store.fail(1)
        case "backward":
            marked = jax.custom_vjp(lambda x: x)
            marked.defvjp(lambda x: (x, None), lambda _, g: (js.tap(record, "backward") or g,))
            return marked(x)
        case "jax.jit" | "js.jit":
            jit = jax.jit if kind == "jax.jit" else js.jit
            return jit(inner)(stores, x) if number < 50 else jit(body)(x)
        case "scan":
            return lax.scan(lambda x, _: (body(x), None), x, length=number % 3)[0]
        case "while":
            return count_to(lambda: number % 3, body, x)
        case "cond":
            return lax.cond(store.peek() % 2 == 1, body, lambda x: x, x)
        case "switch":
            return lax.switch(store.peek() % 3, [lambda x: x, body, lambda x: body(body(x))], x)
        case "cond by lane":
            return lax.cond(x[0] % 2 == 1, body, lambda x: x, x)
        case "while by lane":
            return count_to(lambda: (x[0] + store.peek()) % 3, body, x)
        case "checkpoint":
            return jax.checkpoint(body)(x)
        case "vmap":
            return jax.vmap(body)(x + LANES[:, None]).sum(0) % 64
        case "grad":
            slope, y = jax.grad(lambda x: ((y := body(x)).sum(), y), has_aux=True)(x)
            return (y + slope) % 64
        case "unused":
            body(x)
    return x


def count_to(limit, body, x):
    return lax.while_loop(lambda c: c[0] < limit(), lambda c: (c[0] + 1, body(c[1])), (0, x))[1]


def placements():
    devices = jax.devices()
    line = jax.sharding.Mesh(devices[:2], "x")
    column = jax.sharding.Mesh(np.reshape(devices[:2], (-1, 1)), ("x", "y"))
    sharded = [jax.NamedSharding(mesh, jax.P("x")) for mesh in (line, column)]
    return [*[None] * 5, devices[-1], devices[-1], *sharded]


class Session:
    """One thread's programs on two objects, in a row. Nothing waits for them unless it must."""

    def __init__(self, seed):
        self.seed, self.rng, self.model, self.log = seed, random.Random(seed), Model(), []
        self.stores = [library().Store(), Journal(self.log)]
        self.programs, self.results, self.expected = [], [], []

    def run(self, count):
        try:
            for _ in range(count):
                self.disturb()
                if self.rng.random() < 0.1:
                    self.hand_over()
                else:
                    self.start_program()
            self.check()
        except BaseException as error:
            error.add_note("\n".join(map(str, [f"seed {self.seed}", *self.programs])))
            raise

    def start_program(self):
        rng = self.rng
        jit, place = rng.choice([None, jax.jit, jax.jit, js.jit, js.jit]), rng.choice(placements())
        # Called eagerly, a program is many, and those queued behind a failure do run.
        program = generate(rng, Place(may_fail=jit is not None and rng.random() < 0.25))
        self.programs.append((jit and jit.__module__, place, program))
        x = np.array([rng.randrange(64) for _ in range(4)], np.float32)
        function = functools.partial(traced, program, self.log)
        function = jit(function) if jit else function
        given = x.copy() if jit is js.jit and place is None else jax.device_put(x.copy(), place)
        try:
            self.expected.append(self.model.run(program, x)[0].tolist())
        except Failed:
            with pytest.raises(FAILURE, match="asked to fail"):
                function(self.stores, given)
                js.sync()
            return
        self.results.append(function(self.stores, given))
        if isinstance(given, np.ndarray):
            given[:] = -1

    def hand_over(self):
        js.sync()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: (self.start_program(), js.sync())).result()

    def disturb(self):
        """Does something that must make no difference."""
        match self.rng.randrange(8):
            case 0:  # From here on, only copies of the ids keep the objects.
                self.stores = jax.tree.map(jnp.array, self.stores)
            case 1:
                self.stores = jax.tree.map(np.array, self.stores)
            case 2:
                gc.collect(1)
                js.sync()
            case 3:  # Making an object may sweep, and this one is dropped with work queued.
                library().Store().slow_push(1)
            case 4:
                with pytest.raises(TypeError):
                    js.jit(lambda stores: stores[0].push(1) + 1)(self.stores)
            case 5:
                self.check()

    def check(self):
        assert [int(store.peek()) for store in self.stores] == self.model.states
        assert self.log == self.model.log
        assert [result.tolist() for result in self.results] == self.expected


def check_sessions(seeds, programs_each, threads):
    library()
    with ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(lambda seed: Session(seed).run(programs_each), seeds):
            pass
