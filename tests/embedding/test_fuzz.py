"""A damaged checkpoint gives our own error, or the right table.

Checksums catch accidents, so most cases here sign the damage again to reach the checks behind them.
"""

import hashlib
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import jaxsplice as js
from jaxsplice import embedding

FIXTURE = Path(__file__).parent / "checkpoint-v1"
CASES = int(os.environ.get("JAXSPLICE_FUZZ_CASES", 300))
ODD_VALUES = [None, True, -1, 0, 1, 3, 2**63, 1e300, 0.5, "", "../x", "int32", "Adagrad", [], {}]


class Checkpoint:
    def __init__(self, folder):
        self.folder = shutil.copytree(FIXTURE, folder)
        self.manifest, (self.shard,) = folder / "manifest.json", folder.glob("*.safetensors")
        self.originals = {path: path.read_bytes() for path in (self.manifest, self.shard)}

    def restore(self):
        for path, data in self.originals.items():
            path.write_bytes(data)

    def sign(self, edit=lambda fields: None):
        """Follows the format's description, and so tests it."""
        fields, data = json.loads(self.originals[self.manifest]), self.shard.read_bytes()
        del fields["sha256"]
        fields["files"][0].update(bytes=len(data), sha256=hashlib.sha256(data).hexdigest())
        edit(fields)
        text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        fields["sha256"] = hashlib.sha256(text.encode()).hexdigest()
        self.manifest.write_text(json.dumps(fields))

    def load(self):
        try:
            return embedding.Table.load(self.folder)
        except embedding.CheckpointError as error:
            assert str(self.folder) in str(error)
            return None


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint(tmp_path / "checkpoint")


def mutate(data, rng):
    at, byte = rng.randrange(len(data)), bytes([rng.choice(b'\0\1\xff 0129-,[]{}"')])
    flipped = bytes([data[at] ^ 1 << rng.randrange(8)])
    middle = rng.choice([flipped, flipped, byte, byte + data[at : at + 1], b"", None])
    return data[:at] if middle is None else data[:at] + middle + data[at + 1 :]


def check_usable(table, checkpoint):
    """The table holds what its file says, and still keeps to its capacity."""
    tensors = safetensors.numpy.load_file(checkpoint.shard)
    order = np.argsort(tensors["keys"])
    np.testing.assert_equal(table.export(), (tensors["keys"][order], tensors["rows"][order]))
    table.insert([11, 12, 13], np.ones((3, table.dim)))
    table.step() if tensors["counters"][3] else None
    js.sync()
    capacity = json.loads(checkpoint.manifest.read_text())["table"]["capacity"]
    assert 0 < table.size() <= capacity


def test_accidental_damage_is_refused_or_harmless(checkpoint):
    expected, rng = checkpoint.load().export(), random.Random(0)
    for _ in range(CASES):
        path, data = rng.choice(list(checkpoint.originals.items()))
        path.write_bytes(damaged := mutate(data, rng))
        if table := checkpoint.load():
            assert damaged == data or json.loads(damaged) == json.loads(data)
            np.testing.assert_equal(table.export(), expected)
        checkpoint.restore()


def test_signed_damage_to_the_tensors(checkpoint):
    rng, loaded = random.Random(1), 0
    for _ in range(CASES):
        checkpoint.shard.write_bytes(mutate(checkpoint.originals[checkpoint.shard], rng))
        checkpoint.sign()
        if table := checkpoint.load():
            check_usable(table, checkpoint)
            loaded += 1
    assert 0 < loaded < CASES


def test_signed_damage_to_the_manifest(checkpoint):
    rng, loaded = random.Random(2), 0

    def edit(node):
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if isinstance(node[key], (dict, list)) and rng.random() < 0.9:
            edit(node[key])
        elif rng.random() < 0.2:
            del node[key]
        else:
            node[key] = rng.choice(ODD_VALUES)

    for _ in range(CASES):
        checkpoint.sign(edit)
        if table := checkpoint.load():
            check_usable(table, checkpoint)
            loaded += 1
    assert 0 < loaded < CASES


def retensor(checkpoint, **changes):
    tensors = safetensors.numpy.load_file(checkpoint.shard)
    checkpoint.shard.write_bytes(safetensors.numpy.save(tensors | changes))
    checkpoint.sign()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c.manifest.unlink(), r"no checkpoint.*manifest\.json"),
        (lambda c: os.truncate(c.manifest, 99), r"manifest\.json is truncated"),
        (lambda c: c.manifest.write_text("[" * 10**6), r"manifest\.json is truncated or corrupt"),
        (lambda c: c.sign(lambda f: f.update(version=3)), "version 3, which is newer"),
        (lambda c: c.sign(lambda f: f["table"].update(capacity=1)), "more keys than its capacity"),
        (lambda c: c.shard.unlink(), r"\.safetensors is missing"),
        (lambda c: os.truncate(c.shard, 99), r"\.safetensors is truncated"),
        (lambda c: c.shard.write_bytes(c.shard.read_bytes()[::-1]), r"\.safetensors is corrupt"),
        (lambda c: retensor(c, keys=np.array([3, 3])), "a key twice"),
        (lambda c: retensor(c, ranks=np.zeros((2, 2), np.int64)), "eviction ranks"),
        (lambda c: retensor(c, rows=np.zeros((1, 2), np.float32)), "'rows' is"),
    ],
)
def test_each_refusal_names_the_file_and_the_cause(checkpoint, damage, message):
    damage(checkpoint)
    with pytest.raises(embedding.CheckpointError, match=message):
        embedding.Table.load(checkpoint.folder)
