"""What saving leaves alone, what is never guessed of TFRA's files, and the limits of memory."""

import os
from pathlib import Path

import ml_dtypes  # noqa: F401 - names bfloat16
import numpy as np
import pytest

import jaxsplice as js
from jaxsplice import embedding


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text('{"audio": "a.wav"}\n{"audio": "b.wav"}\n'),
        lambda path: path.write_text(""),
        lambda path: path.write_text("[" * 100_000),
        lambda path: path.write_bytes(b"\xff\xfe\x00"),
        lambda path: path.symlink_to("elsewhere"),
        lambda path: path.mkdir(),
        os.mkfifo,
    ],
)
def test_whatever_has_the_manifests_name_is_kept(tmp_path, make):
    make(path := tmp_path / "manifest.json")
    before = path.lstat()
    with pytest.raises(embedding.CheckpointError, match="belongs to another program"):
        embedding.Table(2).save(tmp_path)
    assert path.lstat()[:7] == before[:7] and os.listdir(tmp_path) == [path.name]


def test_a_manifest_that_appears_during_the_save_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: (tmp_path / "manifest.json").write_text("mine"))
    with pytest.raises(embedding.CheckpointError, match="belongs to another program"):
        embedding.Table(2).save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_only_our_own_drafts_are_removed(tmp_path):
    theirs, ours = tmp_path / "manifest.json.draft", tmp_path / f"manifest.{'0' * 16}.draft"
    theirs.write_text("mine")
    ours.touch()
    embedding.Table(2).save(tmp_path)
    assert theirs.read_text() == "mine" and not ours.exists()


def test_a_folder_is_what_a_shell_would_take_it_for(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    table = embedding.Table(2)
    table.save("~/run")
    write(tmp_path / "home" / "run", [1, 2], np.eye(2), "int64", "float32")
    assert embedding.Table.load("~/run").size() == 0
    assert embedding.Table.from_tfra("~/run", 2).size() == 2
    with pytest.raises(embedding.CheckpointError, match="is a URL"):
        table.save("gs://bucket/run")
    assert os.listdir() == ["home"]
    table.save("./~")
    assert (tmp_path / "~" / "manifest.json").exists()


def write(folder, keys, rows, key_type, row_type):
    (folder / "e_mht_1of1-keys").write_bytes(np.asarray(keys, key_type).tobytes())
    (folder / "e_mht_1of1-values").write_bytes(np.asarray(rows).astype(row_type).tobytes())


def invent(key_type, count=64):
    """Keys that fill their type, as hashes do, and rows."""
    random, bounds = np.random.default_rng(0), np.iinfo(key_type)
    return np.sort(random.integers(bounds.min, bounds.max, count)), random.normal(size=(count, 4))


@pytest.mark.parametrize("key_type", ["int64", "int32"])
@pytest.mark.parametrize("row_type", ["float32", "float16", "bfloat16", "float64"])
def test_each_layout_is_read_when_stated_and_never_guessed(tmp_path, key_type, row_type):
    keys, rows = invent(key_type)
    write(tmp_path, keys, rows, key_type, row_type)
    expected = (keys, rows.astype(row_type).astype(np.float32))
    table = embedding.Table.from_tfra(tmp_path, 4, saved_keys=key_type, saved_rows=row_type)
    np.testing.assert_equal(table.export(), expected)
    if (key_type, row_type) == ("int64", "float32"):
        np.testing.assert_equal(embedding.Table.from_tfra(tmp_path, 4).export(), expected)
        return
    advice = f'saved_keys="{key_type}", saved_rows="{row_type}"'
    with pytest.raises(embedding.CheckpointError, match=advice):
        embedding.Table.from_tfra(tmp_path, 4)


def test_rows_that_diverged_are_not_taken_for_the_noise_of_float32(tmp_path):
    keys, rows = invent("int32")
    rows[::3] = np.nan
    write(tmp_path, keys, rows, "int32", "float16")
    with pytest.raises(embedding.CheckpointError, match="does not show which types"):
        embedding.Table.from_tfra(tmp_path, 4)


def test_hashed_keys_with_float32_rows_need_no_types(tmp_path):
    keys, trained = invent("int64", 640)
    diverged, sparse = trained.copy(), trained * (np.arange(640) % 10 == 0)[:, None]
    diverged[3], diverged[5] = np.nan, -np.inf
    for rows in (diverged, sparse, trained.astype("bfloat16"), np.ones((640, 4))):
        write(tmp_path, keys, rows, "int64", "float32")
        table = embedding.Table.from_tfra(tmp_path, 4)
        np.testing.assert_equal(table.export(), (keys, rows.astype(np.float32)))


@pytest.mark.parametrize("column", [0, np.nan, [np.inf, -np.inf] * 32, 1000 * np.arange(64)])
def test_one_odd_column_is_not_taken_for_the_low_half_of_float32(tmp_path, column):
    keys, rows = invent("int32")
    rows[:, 0] = column
    write(tmp_path, keys, rows[:, :2], "int32", "float16")
    with pytest.raises(embedding.CheckpointError, match="does not show which types"):
        embedding.Table.from_tfra(tmp_path, 2)
    write(tmp_path, keys, rows[:, 1:2] * [0, 0, 0, 1], "int32", "float16")
    with pytest.raises(embedding.CheckpointError, match="does not show which types"):
        embedding.Table.from_tfra(tmp_path, 4)


def test_types_and_numbers_that_a_table_cannot_take_are_refused(tmp_path):
    write(tmp_path, [1], [[1e300]], "int64", "float64")
    with pytest.raises(embedding.CheckpointError, match="too large for float32"):
        embedding.Table.from_tfra(tmp_path, 1, saved_rows=np.float64)
    for option in ({"saved_keys": "string"}, {"saved_rows": "int8"}):
        with pytest.raises(js.Error, match=r"'saved_\w+' must be"):
            embedding.Table.from_tfra(tmp_path, 1, **option)


@pytest.fixture(scope="module")
def memory():
    """The table's own check, reading its files under `root`."""
    source = """
    #include <atomic>
    #include <deque>
    #include "jaxsplice/spare_memory.h"
    std::string mock;
    #define spare_memory(swap) spare_memory(swap, mock)
    #include "%s"

    void spare(std::string_view root, int32_t& mebibytes) {
      mock = root;
      const size_t bytes = js::detail::spare_memory(js::detail::Swap::kCounted);
      mebibytes = bytes == SIZE_MAX ? -1 : bytes >> 20;
    }
    // Each has that many mebibytes of rows, and as many of optimizer state.
    void grow(int32_t tables, int32_t mebibytes, std::string_view root, int32_t& grown) {
      mock = root;
      std::deque<embedding::Store> stores;
      try {
        for (grown = 0; grown < tables; ++grown) {
          stores.emplace_back(1 << 18, 1 << 18, false).reserve(mebibytes, mebibytes);
        }
      } catch (const embedding::OutOfMemory&) {
      }
    }
    """
    return js.native(
        source.replace("%s", str(Path(embedding.__file__).parent / "native" / "store.h")),
        "spare(*, root: str) -> i32",
        "grow(tables: i32, mebibytes: i32, *, root: str) -> i32",
    )


def mock(root, groups, files):
    for name, text in (MACHINE | {"proc/self/cgroup": groups} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return str(root)


M = 2**20
MACHINE = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 921600 kB\nSwapFree: 102400 kB\n"}


def version_2(path, limit, used=0, stat=""):
    files = {"memory.max": limit, "memory.current": used, "memory.stat": stat}
    return {f"sys/fs/cgroup/{path}/{name}": text for name, text in files.items()}


def version_1(path, limit, used=0, stat=""):
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}
    return {f"sys/fs/cgroup/memory/{path}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {"proc/meminfo": ""}, -1),
        ("", {"proc/meminfo": "MemAvailable: 0 kB"}, 0),
        ("0::/", {}, 1000),
        ("0::/", version_2("", "max", 5 * M), 1000),
        ("0::/", version_2("", 100 * M, 30 * M), 70),
        ("0::/", version_2("", 100 * M, 130 * M), 0),
        ("0::/", version_2("", 5000 * M), 1000),
        ("0::/", version_2("", 100 * M, 90 * M, f"inactive_file {M}\nactive_file {4 * M}"), 15),
        ("0::/pod/job", version_2("pod", 50 * M, 10 * M) | version_2("pod/job", "max"), 40),
        ("0::/pod/job", version_2("pod", 50 * M) | version_2("pod/job", 20 * M), 20),
        ("5:cpu:/a\n4:memory:/b\n0::/", version_1("a", M) | version_1("b", 64 * M, 4 * M), 60),
        ("4:memory:/b", version_1("b", 2**63 - 4096, M), 1000),
        ("4:memory:/docker/1f", version_1("", 64 * M, 4 * M), 60),
        ("4:memory:/", version_1("", 9 * M, 9 * M, f"active_file 0\ntotal_active_file {M}"), 1),
    ],
)
def test_the_memory_check_sees_a_containers_limit(memory, tmp_path, groups, files, expected):
    assert memory.spare(root=mock(tmp_path, groups, files)) == expected


def test_growth_counts_all_arrays_and_all_tables(memory, tmp_path):
    roomy = mock(tmp_path / "roomy", "0::/", version_2("", 300 * M))
    assert memory.grow(1, 100, root=roomy) == 1
    assert memory.grow(1, 150, root=roomy) == 0
    full = mock(tmp_path / "full", "0::/", version_2("", 300 * M, 290 * M))
    assert memory.grow(26, 4, root=full) <= 8
