"""Writes what users can store or rely on, as the fixtures of a release.

Run it once, with that release and the oldest JAX installed: python store.py FOLDER
"""

import inspect
import json
import sys
from pathlib import Path

import jax
import numpy as np

import jaxsplice as js
from jaxsplice import embedding

SIGNATURES = (
    "scale(x: T, *, k: int = 3) -> T",
    "matvec(a: f32[m, n].F, x: f32[n]) -> f32[m]",
    "reverse(x: f32[..., n]) -> x",
    "measure(x: f32, *, by: float, text: str) -> f32",
    "class Total(start: int)",
    "Total.add(x: i32)",
    "Total.get() -> i32",
)
TYPES = {"T": ["f32", "i32"]}


def build(folder):
    return js.native(Path(folder, "kernels.cc"), *SIGNATURES, types=TYPES)


def public_names():
    """Each public name, with its parameters if it can be called."""

    @js.resource
    class Resource:
        @js.method("()")
        def method(self):
            pass

    native = js.native("struct Native {};", "class Native()").Native
    found = {f"js.{name}": getattr(js, name) for name in js.__all__}
    found |= {f"embedding.{name}": getattr(embedding, name) for name in embedding.__all__}
    classes = {title: cls for title, cls in found.items() if inspect.isclass(cls)}
    for title, cls in (classes | {"Resource": Resource, "Native": native}).items():
        names = set(dir(cls)) - set(dir(Exception)) - {"method"}
        found |= {f"{title}.{name}": getattr(cls, name) for name in names if name[0] != "_"}
    return {title: _parameters(value) for title, value in sorted(found.items())}


def _parameters(value):
    # Users catch exceptions and are given ops. They construct neither.
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception | js.Op)):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(value).parameters.values()
    ]


def programs(lib):
    lib.scale.deftranspose(lambda g, x, k: lib.scale(g, k=k), wrt="x")

    def export(function, *shapes):
        return jax.export.export(jax.jit(function), disabled_checks=js.export_checks())(*shapes)

    def mixed(a, x):
        return lib.measure(lib.reverse(lib.matvec(a, lib.scale(x))), by=0.5, text="abc")

    sizes = jax.export.symbolic_args_specs((np.ones((2, 3), "f"),) * 2, ("m, n", "b, n"))
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    sharded = jax.ShapeDtypeStruct((4,), np.int32, sharding=rows)
    return {
        "mixed": export(mixed, *sizes).serialize(),
        "gradient": export(lambda x: lib.scale(x, k=5), 1.0).serialize(vjp_order=1),
        "sharded": export(lib.scale, sharded).serialize(),
    }


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps local paths out.
    folder = Path(sys.argv[1])
    lib = build(folder)
    js.save(lib, folder / "kernels.jsl")
    for name, data in programs(lib).items():
        (folder / f"{name}.exported").write_bytes(data)
    lines = (f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in public_names().items())
    (folder / "api.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
