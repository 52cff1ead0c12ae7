"""Restores a state's arrays. Orbax alone would cast them whatever that loses, and pin them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxsplice.embedding import CheckpointError


def restore(
    handler: ocp.StandardCheckpointHandler, folder: epath.Path, like: Mapping[str, object]
) -> dict[str, object]:
    """The arrays by name, typed and sharded as in `like`. Only floats may be rounded."""
    saved = handler.metadata(folder)
    targets = {name: form for name, leaf in like.items() if (form := _form(leaf)) is not None}
    for name, target in targets.items():
        if saved[name].shape != target.shape:
            raise CheckpointError(
                f"jso.Restore: {name} has shape {target.shape}, but was saved with shape "
                f"{saved[name].shape}"
            )
    if narrowed := [name for name in targets if _may_lose(saved[name].dtype, targets[name].dtype)]:
        # Only the values can tell, as for a step that is a Python int until it passes through jit.
        exact = {name: np.empty(saved[name].shape, saved[name].dtype) for name in narrowed}
        values = handler.restore(folder, args=ocp.args.StandardRestore({**like, **exact}))
        for name in narrowed:
            _require_fit(name, np.asarray(values[name]), targets[name].dtype)
        del values
    arrays = dict(handler.restore(folder, args=ocp.args.StandardRestore(dict(like))))
    for name, leaf in like.items():
        if isinstance(leaf, jax.Array) and not leaf.committed and leaf.sharding.num_devices == 1:
            arrays[name] = _uncommitted(arrays[name])
    return arrays


def _uncommitted(array: jax.Array) -> jax.Array:
    """A copy that JAX may move. One that is pinned to a device cannot meet a sharded table."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = _uncommitted(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return jax.device_put(np.asarray(array))


def _form(leaf: object) -> jax.ShapeDtypeStruct | None:
    """The shape and the type that Orbax gives for this target. None for a random key."""
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        array = np.asarray(leaf)
        return jax.ShapeDtypeStruct(array.shape, array.dtype)
    if jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
        return None
    return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))


def _may_lose(saved: np.dtype, target: np.dtype) -> bool:
    kinds = (np.floating, np.complexfloating)
    rounds = any(jnp.issubdtype(saved, kind) and jnp.issubdtype(target, kind) for kind in kinds)
    widens = np.can_cast(saved, target) and saved.itemsize < target.itemsize
    return saved != target and not rounds and not widens


def _require_fit(name: str, values: np.ndarray, target: np.dtype) -> None:
    if np.iscomplexobj(values):
        fits = False
    else:
        with np.errstate(all="ignore"):
            cast = values.astype(target)
            fits = bool(((cast == values) & (cast.real.astype(values.dtype) == values)).all())
    if not fits:
        raise CheckpointError(
            f"jso.Restore: {name} was saved as {values.dtype}, and its values do not fit in "
            f"{target}; make it a NumPy array of {values.dtype} in the state"
        )
