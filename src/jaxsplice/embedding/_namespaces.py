"""The shuffle of 64-bit keys that a namespace stands for.

Saved tables hold its results, so it must never change. It is a Feistel network, which is one to one
whatever its rounds do, and needs only the 32-bit arithmetic that JAX always has.
"""

import hashlib

import numpy as np

from jaxsplice.embedding._types import HostOrDeviceArray

_ROUNDS = 4


def shuffle(
    namespace: str, low: HostOrDeviceArray, high: HostOrDeviceArray
) -> tuple[HostOrDeviceArray, HostOrDeviceArray]:
    """The `uint32` halves of keys after the namespace's shuffle."""
    digest = hashlib.blake2b(namespace.encode(errors="surrogatepass"), digest_size=4 * _ROUNDS)
    with np.errstate(over="ignore"):  # NumPy warns when a scalar wraps around.
        for salt in np.frombuffer(digest.digest(), "<u4"):
            low, high = high ^ _mix(low ^ salt), low
    return low, high


def _mix(word: HostOrDeviceArray) -> HostOrDeviceArray:
    """MurmurHash3's finalizer, in which every input bit reaches every output bit."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
