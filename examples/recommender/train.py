"""Trains a recommender whose users and items live in embedding tables.

    python examples/recommender/train.py [ratings.csv] [--checkpoint FOLDER] [--epochs N]

A tenth of the ratings is held out for the final test. Another tenth chooses the penalty, unless
--penalty gives it, and then joins the training data. With no file, it makes up its own ratings.
With --checkpoint, it saves after each epoch and resumes from the last one.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import ratings
from batches import Batches
from tqdm import tqdm

import jaxsplice as js
from jaxsplice import embedding
from jaxsplice import orbax as jso

FACTORS = 32
BATCH = 512
PENALTIES = (0.04, 0.08, 0.12)
MAX_NORM = 100.0
OPTIMIZER = optax.adam(1e-4)


class Head(eqx.Module):
    """The dense part, which Optax trains. A row is a bias followed by factors."""

    mean: jax.Array
    importance: jax.Array
    recency: jax.Array  # How much of the history is added to the user.

    def __call__(self, rows):
        user, item = rows["user"] + self.recency * rows["history"], rows["item"]
        taste = (user[..., 1:] * item[..., 1:]) @ self.importance
        return self.mean + user[..., 0] + item[..., 0] + taste


class State(eqx.Module):
    """All that a checkpoint holds."""

    tables: embedding.Collection
    head: Head
    moments: optax.OptState
    penalty: jax.Array


def new_state(batches, penalty):
    options = {"optimizer": embedding.Adagrad(0.05), "initializer": embedding.Normal(0.03)}
    users, items = (embedding.Table(1 + FACTORS, seed=seed, **options) for seed in (0, 1))
    tables = embedding.Collection(
        {"user": users, "item": items, "history": items}, pool={"history": "mean"}
    )
    mean = batches.values[batches.known].mean()
    head = Head(jnp.float32(mean), jnp.ones(FACTORS), jnp.zeros(1 + FACTORS))
    return State(tables, head, OPTIMIZER.init(head), jnp.float32(penalty))


@js.jit
def train_step(state, features, values):
    def loss(head):
        # The anchor is what makes JAX run the tables' backward pass.
        rows = state.tables.embed(features, head.mean)
        sizes = (rows["user"] ** 2).sum() + (rows["item"] ** 2).sum()
        return ((head(rows) - values) ** 2).sum() + state.penalty * sizes

    gradients = jax.grad(loss)(state.head)
    # One norm covers the head and the rows, so that clipping keeps the step's direction.
    norm = jnp.hypot(optax.tree.norm(gradients), state.tables.gradient_norm())
    scale = jnp.minimum(1, MAX_NORM / norm)
    state.tables.step(scale=scale)
    updates, moments = OPTIMIZER.update(optax.tree.scale(scale, gradients), state.moments)
    return State(state.tables, eqx.apply_updates(state.head, updates), moments, state.penalty)


@js.jit
def rmse(state, features, values):
    return jnp.sqrt(jnp.mean((state.head(state.tables.lookup(features)) - values) ** 2))


def fit(state, batches, epochs, manager=None):
    for epoch in tqdm(epochs, unit="epoch", disable=None, leave=False):
        for features, values in batches.epoch(epoch, BATCH):
            state = train_step(state, features, values)
        if manager:
            manager.save(epoch + 1, args=jso.Save(state))
    return state


def choose_penalty(data, training, validation, epochs):
    batches, errors = Batches(data, training), {}
    for penalty in PENALTIES:
        state = fit(new_state(batches, penalty), batches, range(epochs))
        errors[penalty] = float(rmse(state, *batches.of(validation)))
        print(f"penalty {penalty}: validation RMSE {errors[penalty]:.4f}")
    return min(errors, key=errors.get)


def train(data, epochs, penalty, manager):
    rows = np.arange(len(data.values))
    test, validation, training = rows[::10], rows[1::10], rows[rows % 10 > 1]
    batches = Batches(data, np.union1d(training, validation))
    errors = data.values[test] - data.values[batches.known].mean()
    print(f"{len(rows)} ratings, {len(set(data.users))} users, {len(set(data.items))} items")
    print(f"RMSE of the mean: {np.sqrt(np.mean(errors**2)):.4f}")

    done = manager.latest_step() if manager else None
    if done is not None:
        state = manager.restore(done, args=jso.Restore(new_state(batches, 0)))
        print(f"resuming after epoch {done}, with its penalty of {state.penalty:g}")
    else:
        if penalty is None:
            penalty = choose_penalty(data, training, validation, epochs)
        state = new_state(batches, penalty)
    state = fit(state, batches, range(done or 0, epochs), manager)
    print(f"held-out RMSE: {rmse(state, *batches.of(test)):.6f}")


def open_checkpoints(folder):
    if folder is None:
        return contextlib.nullcontext()
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    return ocp.CheckpointManager(folder.expanduser().absolute(), options=options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", type=Path, help="lines of user, item and rating")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to and resume from")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--penalty", type=float, help="on the squares of the rows")
    options = parser.parse_args()
    try:
        data = ratings.read(options.ratings) if options.ratings else ratings.invent()
        if len(data.values) < 3:
            sys.exit(f"{options.ratings}: too few ratings, as the first two are held out")
        with open_checkpoints(options.checkpoint) as manager:
            train(data, options.epochs, options.penalty, manager)
    except (OSError, ratings.RatingsError, embedding.CheckpointError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
