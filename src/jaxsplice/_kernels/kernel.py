"""The code behind an op, as the runtime knows it."""

import abc
import hashlib
import itertools
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from jax.extend.core import Effect

from jaxsplice import _runtime
from jaxsplice._jax import effects
from jaxsplice._jax.features import ORDER
from jaxsplice._signature import ArraySpec, Signature, Statics, Variant

Access = _runtime.Access

_counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def unique_key(description: str) -> str:
    """A key that no other kernel of this process has, but that a rerun of the program gets again.

    So the lowered text is the same, and JAX's persistent cache hits. The cached program finds the
    function by this key when it is loaded, and so never runs an old one.
    """
    digest = hashlib.sha256(description.encode(errors="replace")).hexdigest()[:16]
    # The counters are shared by prefix, so that their number is bounded.
    return f"{digest}.{next(_counters[digest[:3]])}"


def encode_statics(statics: Statics) -> str:
    """The text that the runtime's `Statics` class reads."""
    parts = []
    for value in statics.values():
        if isinstance(value, str):
            parts.append(f"s{len(value.encode())}:{value}")
        elif isinstance(value, tuple):
            parts.append(f"t{len(value)}:{''.join(f'{each};' for each in value)}")
        elif isinstance(value, float):
            parts.append(f"f{struct.unpack('q', struct.pack('d', value))[0]};")
        else:
            parts.append(f"i{int(value)};")
    return "".join(parts)


@dataclass(frozen=True)
class Target:
    """What a custom call names, so that the runtime finds one kernel."""

    handler: str
    key: str
    statics: str = ""
    registration: object = field(default=None, compare=False)  # Keeps the kernel registered.


class Kernel(abc.ABC):
    """A function in all its variants, and on all the platforms where it can run."""

    # Whether a shared `...` argument must be copied for each item, as the function sees one axis.
    contiguous: bool
    # Whether the key means the same code in another process.
    exportable = False

    def __init__(self, signature: Signature, access: Access = Access.NONE) -> None:
        self.signature = signature
        self.access = access

    @abc.abstractmethod
    def target(self, variant: Variant, statics: Statics, platform: str) -> Target | None:
        """How to call the function on `platform`, if it runs there."""

    def can_fail(self, variant: Variant, platform: str) -> bool:
        """Whether a call may raise. One that cannot has no status to share between devices."""
        return True

    def specialise(self, variant: Variant, shapes: Sequence[Sequence[int]], items: int) -> str:
        """Makes CPU code for these core shapes if the batch would pay for it, and names them."""
        return ""

    def prefers_host(self, results: Sequence[Sequence[int]]) -> bool:
        """Whether an item with these results is better run on the host than by its GPU code."""
        return False

    def warn_of_staging(self) -> None:
        """Called when a GPU program is to run it on the host, which its author may not expect."""
        return None

    @property
    def is_ordered(self) -> bool:
        """Whether calls keep program order: those of a method, and of an op with no results."""
        return self.access is not Access.NONE or not self.signature.results

    @property
    def effects(self) -> frozenset[Effect]:
        if not self.is_ordered:
            return frozenset()
        ORDER.require()
        signature, writes = self.signature, self.access is not Access.READ
        return effects.of_call(signature.title, writes=writes, has_results=bool(signature.results))

    def layout(self, variant: Variant, value: _runtime.ValueType | None = None) -> _runtime.Layout:
        """The buffers that the runtime is to expect, and for a method of a value, its class."""

        def described(array: ArraySpec) -> _runtime.ArraySpec:
            return _runtime.ArraySpec(
                core_rank=array.rank,
                itemsize=self.signature.dtype(array, variant).value.itemsize,
                takes_batch=array.takes_batch,
                in_place=-1 if array.in_place is None else array.in_place,
            )

        return _runtime.Layout(
            arguments=list(map(described, self.signature.arguments)),
            results=list(map(described, self.signature.results)),
            access=self.access,
            value=value,
        )
