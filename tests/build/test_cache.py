"""The cache rebuilds when anything changed, and only then."""

import codecs
import dataclasses
import os
import shutil
import stat
import time

import pytest
from support import run_python

import jaxsplice as js
from jaxsplice._build.cache import folder as cache_folder
from jaxsplice._build.cache import store
from jaxsplice._os import system

SIGNATURE = "value() -> i32"


def value(source="void value(int32_t& y) { y = VALUE; }", **options):
    return int(js.native(source, SIGNATURE, **options).value())


def key(lib):
    return type(lib)._code_of(lib).cpu.identity.key


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_nothing_changed_starts_no_process(cache, processes):
    assert value(flags=["-DVALUE=1"], libraries=["m"]) == 1
    assert processes
    processes.clear()
    assert value(flags=["-DVALUE=1"], libraries=["m"]) == 1
    assert not processes
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


def test_source_flags_compiler_and_cpu(cache, processes, monkeypatch, tmp_path):
    assert value(flags=["-DVALUE=1"]) == 1
    assert value(flags=["-DVALUE=2"]) == 2
    assert value("void value(int32_t& y) { y = -VALUE; }", flags=["-DVALUE=2"]) == -2
    assert len(processes) == 3
    for number in (3, 44):  # A compiler that is upgraded in place.
        monkeypatch.setenv("CXX", script(tmp_path / "cxx", f'exec c++ -DVALUE={number} "$@"'))
        assert value() == number
    other = dataclasses.replace(system.this_cpu(), features=frozenset({"sse2"}))
    monkeypatch.setattr(system, "this_cpu", lambda: other)
    assert value() == 44
    assert len(processes) == 6


def test_headers_in_an_awkward_folder(monkeypatch, tmp_path, processes, compiler):
    home = tmp_path / "dé jà, $(vu) #1; 'x' \"y\""
    first, second = home / "first", home / "second"
    first.mkdir(parents=True)
    second.mkdir()
    monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(home / "cache"))
    source, header = home / "kérnel.cc", second / "value.h"
    source.write_text('#include "value.h"\nvoid value(int32_t& y) { y = VALUE; }')

    def built():
        return value(source, include_dirs=[first, second])

    for number in (1, 2):  # The same size and the same old date.
        header.write_text(f"#define VALUE {number}")
        os.utime(header, (1e9, 1e9))
        assert built() == number
    header.touch()
    assert built() == 2
    assert len(processes) == 4  # Each of two builds compiles, then links.
    (first / "value.h").write_text("#define VALUE 3")
    assert built() == 3


def test_a_header_whose_path_the_compiler_misreports(cache, tmp_path, compiler):
    (folder := tmp_path / "back\\ slash").mkdir()
    for number in (1, 2):
        (folder / "value.h").write_text(f"void value(int32_t& y) {{ y = {number}; }}")
        assert value("#include <value.h>", include_dirs=[folder]) == number


def test_text_includes_from_the_working_folder(tmp_path, monkeypatch):
    for number in (1, 2):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        (tmp_path / str(number) / "value.h").write_text(f"#define VALUE {number}")
        assert value('#include "value.h"\nvoid value(int32_t& y) { y = VALUE; }') == number
        assert value("#include <value.h>\nvoid value(int& y) { y = VALUE; }", flags="-I.") == number


def test_a_header_edited_during_the_build(cache, tmp_path, monkeypatch):
    header = tmp_path / "value.h"
    header.write_text("#define VALUE 1")
    edit = f'c++ "$@"; echo "#define VALUE 2" > "{header}"'
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", edit))
    assert [value(flags=["-include", str(header)]) for _ in range(2)] == [1, 2]


def test_files_as_editors_save_them(tmp_path):
    text = "// caf\xe9\n#define VALUE \\\n\t7\nvoid value(int32_t& y) { y = VALUE; } // end"
    path, keys = tmp_path / "kernel.cc", set()
    for data in (
        text.encode(),
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        text.replace("\n", "\r").encode("utf-16"),
        text.encode("latin-1"),
    ):
        path.write_bytes(data)
        assert value(path) == 7
        keys.add(key(js.native(path, SIGNATURE)))
    assert len(keys) <= 2


def test_the_key_does_not_depend_on_the_cache_folder(tmp_path, monkeypatch):
    keys = set()
    for folder in ("a", "b"):
        monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(tmp_path / folder))
        source = "void value(int32_t& y) { static auto f = [] { return __FILE__; }; throw f(); }"
        keys.add(type(lib := js.native(source, SIGNATURE))._code_of(lib).cpu.identity)
    assert len(keys) == 1


@pytest.mark.parametrize("pattern", ["*.so", "record.json"])
def test_a_truncated_entry_heals(cache, processes, pattern):
    assert value(flags=["-DVALUE=5"]) == 5
    (path,) = cache.glob(f"*/{pattern}")
    half = path.read_bytes()[: path.stat().st_size // 2]
    path.unlink()  # This process has the file mapped.
    path.write_bytes(half)
    assert value(flags=["-DVALUE=5"]) == 5
    assert len(processes) == 2


def test_eight_processes_at_once_after_a_killed_build(cache, tmp_path):
    log, armed = tmp_path / "log", tmp_path / "armed"
    armed.touch()
    compiler = script(
        tmp_path / "cxx",
        f"""for last; do :; done
        if rm "{armed}" 2>/dev/null; then echo partial > "$last"; kill -9 $PPID; exit; fi
        echo built >> "{log}"; exec c++ "$@"
        """,
    )
    printed = run_python(
        """
        import os

        def start():
            if child := os.fork():
                return child
            lib = js.native("void value(int32_t& y) { y = 8; }", "value() -> i32")
            os._exit(int(lib.value()))

        def finish(child):
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        print(finish(start()), *map(finish, [start() for _ in range(8)]))
        """,
        env={"CXX": compiler},
    )
    assert printed.split() == ["-9"] + ["8"] * 8
    assert log.read_text() == "built\n"
    assert sorted(path.suffix for path in cache.glob("js-*[0-9a-f]/*")) == [".json", ".so"]


def test_a_slow_build_says_so(cache, capsys, monkeypatch):
    monkeypatch.setattr(store, "_QUIET_SECONDS", 0.01)
    value(flags=["-DVALUE=1"])
    assert "compiling value with" in capsys.readouterr().err
    value(flags=["-DVALUE=1"])
    assert not capsys.readouterr().err


def test_the_size_limit_removes_the_least_lately_used(cache, monkeypatch, processes):
    value(flags=["-DVALUE=1"])
    value(flags=["-DVALUE=2"])
    value(flags=["-DVALUE=1"])
    time.sleep(0.05)  # What was used within a tick of a build's start is spared.
    (cache / "notes").mkdir()
    limit = sum(each.size for each in cache_folder.usage(cache)) + 2000
    monkeypatch.setenv("JAXSPLICE_CACHE_SIZE", str(limit))
    value(flags=["-DVALUE=3"])
    assert len(list(cache_folder.usage(cache))) == 2
    value(flags=["-DVALUE=1"])
    assert len(processes) == 3
    assert (cache / "notes").exists()


def test_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Unlike permissions, this stops root too.
    monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(RuntimeWarning, match="read-only.*JAXSPLICE_CACHE_DIR"):
        assert value(flags=["-DVALUE=1"]) == 1


def test_a_read_only_folder_still_serves_its_entries(cache, processes):
    value(flags=["-DVALUE=1"])
    cache.chmod(0o500)
    assert (value(flags=["-DVALUE=1"]), len(processes)) == (1, 1)
    with pytest.warns(RuntimeWarning, match="read-only"):
        assert value(flags=["-DVALUE=2"]) == 2


def test_a_folder_that_others_can_write(cache):
    cache.mkdir()
    cache.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users could write.*from 777 to 700"):
        value(flags=["-DVALUE=1"])
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    cache.chmod(0o1777)
    with pytest.warns(RuntimeWarning, match="shared with other users"):
        value(flags=["-DVALUE=1"])


def test_clearing_the_cache_leaves_loaded_code_working(cache):
    lib = js.native("void value(int32_t& y) { y = 61; }", SIGNATURE)
    shutil.rmtree(cache)
    assert lib.value() == 61
