"""Builds one kernel again with its core sizes as constants, which the compiler can then unroll."""

import dataclasses
import math
from collections.abc import Sequence

from jaxsplice._build.binary import from_source, loader
from jaxsplice._build.binary.keys import Identity, key_of
from jaxsplice._build.compile import glue
from jaxsplice._build.request import Math, Request, Sized
from jaxsplice._errors import BuildError
from jaxsplice._os import system
from jaxsplice._signature import Variant

_LARGEST_SIZE = 16
# A batch with fewer items or elements than these would seldom win back a second of building.
_FEWEST_ITEMS, _FEWEST_ELEMENTS = 1000, 100_000


class SizedBuilds:
    """The builds of a library for particular sizes.

    Each is a second copy of the user's code, so a library that could tell the copies apart has
    none. Nor has one under math="strict", where unrolling changes which multiply-adds are fused.
    """

    def __init__(self, request: Request, general: loader.Binary) -> None:
        self._request, self._general = request, general
        self._addresses: dict[Sized, int | None] = {}

    def find(
        self, kernel: int, variant: Variant, shapes: Sequence[Sequence[int]], items: int
    ) -> tuple[str, int] | None:
        """The name and entry point of the build for a batch, if one would pay and can be made.

        `shapes` has the core axes of the arguments and the results.
        """
        request, signature = self._request, self._request.declared.kernels[kernel]
        if not request.parallel or request.math is Math.STRICT or signature.owner:
            return None
        if items < _FEWEST_ITEMS or items * sum(map(math.prod, shapes)) < _FEWEST_ELEMENTS:
            return None
        declared = tuple(array.sizes for array in signature.arguments + signature.results)
        sizes = tuple(
            tuple(n if n <= _LARGEST_SIZE else size for size, n in zip(own, shape, strict=True))
            for own, shape in zip(declared, shapes, strict=True)
        )
        if sizes == declared or request.source.is_empty:
            return None
        sized = Sized(kernel, variant, sizes)
        if sized not in self._addresses:
            self._addresses[sized] = self._build(sized)
        address = self._addresses[sized]
        return None if address is None else (sized.name, address)

    def _build(self, sized: Sized) -> int | None:
        request, general = self._request, self._general
        try:
            # A file or the compiler may have changed since the library was loaded.
            built = from_source.build(request)
            same = from_source.identify(request, built) == general.identity
            if not same or system.has_own_state(built.product.path):
                return None
            built = from_source.build(dataclasses.replace(request, sized=sized))
            if key_of(request, built.product.own) != general.identity.key:
                return None
            identity = Identity(f"{general.key}/{sized.name}", built.product.digest)
            binary = loader.open_library(
                built.product.path, identity, request.declared, built.shared
            )
            return binary.address(glue.kernel_symbol(sized.kernel, sized.variant))
        except (BuildError, OSError):  # The general kernel does the same work.
            return None
