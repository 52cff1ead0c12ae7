"""The keys by which programs name native code.

A key comes from what the user wrote, and from nothing else. So a program that was exported with one
compiler, CPU, folder or version of jaxsplice finds the library that another builds.

One process may still hold two builds with the same key and different machine code, as after CXX
changed or a static archive was rebuilt. Each therefore also has an exact key, which adds a digest
of the code. The first to load gives programs the plain key, and any later one its exact key.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from jaxsplice._build import flags
from jaxsplice._build.cache.store import fingerprint
from jaxsplice._build.request import Math, Request


@dataclass(frozen=True)
class Identity:
    """Which build some code is."""

    key: str  # Stands for the user's inputs.
    digest: str  # Stands for the machine code.

    @property
    def exact_key(self) -> str:
        return f"{self.key}-{self.digest[:16]}"


def key_of(request: Request, own_files: Sequence[str]) -> str:
    """`own_files` has the digests of the user's headers and `sources=`, as they were read.

    Exported programs hold the result, so any change here orphans them.
    """
    return fingerprint(
        request.source.text,
        request.declared.texts,
        request.declared.types,
        list(flags.without_folders(request.flags)),
        request.parallel,
        [path.suffix for path in request.sources],
        [os.path.basename(library) for library in request.libraries],
        own_files,
        *([] if request.math is Math.VECTOR else [request.math.value]),
    )


_first_digests: dict[str, str] = {}


def claim(identity: Identity) -> str:
    """The key that means this build, and no other, for the rest of this process."""
    first = _first_digests.setdefault(identity.key, identity.digest)
    return identity.key if first == identity.digest else identity.exact_key
