"""Builds a request for this machine's CPU, and opens the result."""

import dataclasses
import time

from jaxsplice._build.binary import notes
from jaxsplice._build.binary.keys import Identity, key_of
from jaxsplice._build.binary.loader import Binary, open_library, warn_if_stale
from jaxsplice._build.cache import store
from jaxsplice._build.compile import plan
from jaxsplice._build.request import Request
from jaxsplice._errors import BuildError
from jaxsplice._os import system


@dataclasses.dataclass(frozen=True)
class Fresh:
    """A loaded library, with what its build found out."""

    binary: Binary
    marked: bool  # Whether JS_KERNEL stands anywhere in the user's files.
    own_paths: tuple[str, ...]  # Those files, besides the source.


def build_and_load(request: Request) -> Fresh:
    started = time.time()
    built = build(request)
    try:
        binary = _load(request, built)
    except BuildError:
        if built.product.path.exists():
            raise
        # Another process cleared the cache in between.
        built = build(request)
        binary = _load(request, built)
    store.trim(started)
    return Fresh(binary, built.product.marked, built.product.own_paths)


def build(request: Request) -> plan.Built:
    return plan.build(request, system.this_cpu().native_flags)


def identify(request: Request, built: plan.Built) -> Identity:
    return Identity(key_of(request, built.product.own), built.product.digest)


def _load(request: Request, built: plan.Built) -> Binary:
    warn_if_stale(built.shared)
    identity = identify(request, built)
    try:
        infallible = notes.infallible([built.product.path.read_bytes()])
    except OSError as error:
        raise BuildError(f"{request.declared.title}: cannot read its build: {error}") from None
    binary = open_library(built.product.path, identity, request.declared, built.shared)
    return dataclasses.replace(binary, infallible=infallible)
