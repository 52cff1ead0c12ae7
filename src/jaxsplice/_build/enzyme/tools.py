"""The wheels' programs, dressed as compilers so that `steps` can run and cache them."""

import functools
import os
import re
import signal
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxsplice._build.cache.stamps import digest_file
from jaxsplice._build.compile import toolchain
from jaxsplice._build.compile.toolchain import Compiler
from jaxsplice._build.enzyme import (
    aliases,
    code,
    diagnose,
    exits,
    flags,
    hazards,
    ir,
    pieces,
    precautions,
    running,
    wheels,
    zeros,
)
from jaxsplice._build.enzyme.precautions import Precaution
from jaxsplice._errors import BuildError

HOME = Path(__file__).parent
_DEFAULT_SECONDS = 120.0

# The file that is compiled. Under another name, a memmove of values that have derivatives is
# refused, and not differentiated wrongly. hazards.py says why no global has a derivative.
_MAIN = b"""\
#pragma redefine_extname memmove js_enzyme_memmove
#ifdef JS_ENZYME_RELEASE_LATE
#include <js_enzyme/release_late.h>
#endif
#pragma clang attribute JS_GLOBALS.push \\
  (__attribute__((__annotate__("enzyme_inactive"))), apply_to = variable(is_global))
#include "%s"
#pragma clang attribute JS_GLOBALS.pop
"""

_OPTIONS = {
    # A loop would otherwise get a copy for when the zero is 0, with the edits undone.
    Precaution.EDIT_FIRST: "-unswitch-threshold=0",
    Precaution.KEEP_BRANCHES: (
        "-enable-dfa-jump-thread=0 -jump-threading-threshold=0 -simplifycfg-max-small-block-size=0"
    ),
    Precaution.KEEP_EACH_PASS: "-enzyme-loop-invariant-cache=0",
    Precaution.KEEP_MORE: "-enzyme-mincut-cache=0",
}

Done = subprocess.CompletedProcess[str]
_Run = Callable[..., tuple[Done, Path]]  # It takes `llvm`, as `Clang._compile` does.


def time_limit() -> float:
    text = os.environ.get(diagnose.TIME_LIMIT) or str(_DEFAULT_SECONDS)
    if not re.fullmatch(r"\d{1,7}(\.\d*)?", text) or float(text) < 0.001:
        raise BuildError(f"{diagnose.TIME_LIMIT} is {text!r}; write seconds, such as 600")
    return float(text)


@functools.cache
def _own_code() -> list[str]:
    return [digest_file(path) for path in (wheels.REQUIREMENTS, *sorted(HOME.glob("*.py")))]


@dataclass(frozen=True)
class _Tool(Compiler):
    """Its `command` is the user's compiler, whose standard headers it reads."""

    title: str

    @property
    def name(self) -> str:
        return "Enzyme"

    @property
    def identity(self) -> list[object]:
        return [super().identity, type(self).__name__, _own_code()]

    def _child(self, action: str, *arguments: str) -> Done:
        home, seconds = wheels.require(self.title), time_limit()
        done = toolchain.run(wheels.child_command(home, action, str(seconds), *arguments))
        if done.returncode == -signal.SIGALRM:
            raise BuildError(diagnose.too_slow(self.title, seconds))
        return done

    def _succeeded(self, done: Done) -> Done:
        if done.returncode != 0:
            raise BuildError(diagnose.crash(self.title, done.returncode, done.stdout, ""))
        return done


@dataclass(frozen=True)
class Clang(_Tool):
    """Makes bitcode that Enzyme has not seen. Its flags are those of `clang -cc1`."""

    toolchain_flags: tuple[str, ...]  # Those that choose the standard library.

    @property
    def identity(self) -> list[object]:
        return [super().identity, self.toolchain_flags]

    def run(self, arguments: Sequence[str]) -> Done:
        done, output = self._compile(arguments, "-fembed-bitcode=bitcode")
        if done.returncode == 0:
            output.write_bytes(ir.embedded_bitcode(_read(output)))
        elif not diagnose.is_in_source(done.stdout):
            raise BuildError(diagnose.crash(self.title, done.returncode, done.stdout, ""))
        return _from_clang(done)

    def _compile(
        self, arguments: Sequence[str], *extra: str, llvm: Sequence[str] = ()
    ) -> tuple[Done, Path]:
        """`extra` has more flags for Clang, and `llvm` options for LLVM and Enzyme."""
        # They end as `Unit.run` ends them.
        *options, _, _, rule, source, _, _, output = arguments
        options += ["-sys-header-deps", "-MT", "unit", "-dependency-file", rule, "-nostdinc++"]
        is_c = source.endswith(".c")
        for folder in _system_headers(self.command, self.toolchain_flags, is_c):
            options += ["-isystem", folder]
        # The entry point compiles every file under one name, so that one includes ours.
        found = self._clang(_MAIN % os.fsencode(source), Path(output), *options, *extra, llvm=llvm)
        if (listed := Path(rule)).exists():
            listed.write_bytes(re.sub(rb"\s/enzyme_call/source\.cpp", b" ", listed.read_bytes()))
        return found

    def _clang(
        self, source: bytes, output: Path, *options: str, llvm: Sequence[str]
    ) -> tuple[Done, Path]:
        main = output.with_name("main")
        main.write_bytes(source)
        if llvm:
            # The entry point ignores -mllvm. This flag's value reaches LLVM's parser all the same.
            words = main.with_name("options")
            words.write_text(" ".join(["0", *llvm]))
            options += ("-mlimit-float-precision", f"@{words}")
        return self._child("clang", str(main), str(output), *options), output


@dataclass(frozen=True)
class Enzyme(Clang):
    """Makes text for llvmlite, in which every call of Enzyme has become a derivative."""

    taken: Precaution
    has_reverse: bool
    is_strict: bool
    has_libraries: bool

    @property
    def identity(self) -> list[object]:
        return [super().identity, self.taken.value, self.is_strict, self.has_libraries]

    @property
    def _options(self) -> list[str]:
        return [option for each, option in _OPTIONS.items() if each in self.taken]

    def run(self, arguments: Sequence[str]) -> Done:
        # Printing is slow. This precaution is taken last, when the listing has been read already.
        keeps_more = Precaution.KEEP_MORE in self.taken
        differentiate = self._prepare(arguments)
        done, output = differentiate(llvm=self._options + ["-enzyme-print"] * (not keeps_more))
        listing = done.stdout
        if diagnose.is_in_source(listing):
            return _from_clang(done)
        text = _read(output) if done.returncode == 0 else ""
        self._require(Precaution.EDIT_FIRST, exits.are_called(text or listing))
        self._require(Precaution.CHECK_ACTIVITY, precautions.has_mixed_activity(listing))
        if self.has_reverse and precautions.has_loop_with_two_entries(listing):
            self._require(Precaution.KEEP_BRANCHES, True)
            raise BuildError(diagnose.two_entries(self.title))
        if pieces.moves_floats(listing):
            raise BuildError(diagnose.bytewise(self.title))
        if diagnose.has_error(listing):
            # Line numbers are asked for only now, as llvmlite might not read them.
            again = self._compile(arguments, *flags.WITH_LINES, llvm=self._options)[0].stdout
            printed = again if diagnose.has_error(again) else code.FUNCTION.sub("", listing)
            raise BuildError(diagnose.errors(self.title, printed, output.parent))
        if done.returncode != 0:
            is_invalid = diagnose.wrote_invalid_code(listing)
            self._require(Precaution.KEEP_EACH_PASS, self.has_reverse and is_invalid)
            source = _read(Path(arguments[-4]))
            raise BuildError(diagnose.crash(self.title, done.returncode, listing, source))
        self._refuse_hazards(text)
        if self.has_reverse:
            self._require(Precaution.RELEASE_LATE, precautions.has_shared_release(listing))
            self._require(Precaution.EDIT_FIRST, aliases.may_mislead(listing))
            self._require(Precaution.EDIT_FIRST, running.may_be_cut_short(listing))
            if running.is_cut_short(listing):
                raise BuildError(diagnose.running_value(self.title))
            if pieces.passes_floats_as_pointer(listing):
                raise BuildError(diagnose.small_struct(self.title))
            self._require(Precaution.KEEP_MORE, precautions.has_quicksort(listing))
            if keeps_more or precautions.counts_iterations(listing):
                self._check_counters(differentiate)
        text = zeros.guarded(aliases.defined(text), has_reverse=self.has_reverse)
        text = ir.for_llvmlite(text, is_strict=self.is_strict, has_libraries=self.has_libraries)
        output.write_text(text, encoding="utf-8")
        return Done(done.args, 0, "")

    def _prepare(self, arguments: Sequence[str]) -> _Run:
        """What runs Enzyme: on the source, or on its optimised code with our edits."""
        if Precaution.EDIT_FIRST not in self.taken:
            return functools.partial(self._compile, arguments)
        # Loops of unknown length are not yet unrolled where Enzyme usually runs.
        options = ["-enzyme-enable=0", "-unroll-runtime=0"]
        if Precaution.KEEP_BRANCHES in self.taken:
            options.append(_OPTIONS[Precaution.KEEP_BRANCHES])
        done, output = self._compile(arguments, llvm=options)
        self._succeeded(done)
        text = exits.throwing(_read(output))
        text = aliases.hidden(running.hidden(text)) if self.has_reverse else text
        output.write_text(ir.downgraded(text), encoding="utf-8")
        edited = str(output.with_name("edited.bc"))
        self._succeeded(self._child("encode", str(output), edited))
        return functools.partial(self._clang, b"", output, "-mlink-bitcode-file", edited)

    def _require(self, precaution: Precaution, is_needed: bool) -> None:
        if is_needed and precaution not in self.taken:
            raise precautions.Needed(precaution)

    def _refuse_hazards(self, text: str) -> None:
        if symbols := hazards.written_globals(text):
            raise BuildError(diagnose.written(self.title, symbols))
        if symbol := hazards.lost_return(text):
            raise BuildError(diagnose.indirect(self.title, symbol))
        if hazards.needs_digamma(text) and not self.has_libraries:
            raise BuildError(diagnose.no_digamma(self.title))

    def _check_counters(self, differentiate: _Run) -> None:
        """This takes a run of its own, as code that Enzyme has not tidied ends up slower."""
        raw = [*self._options, "-enzyme-print", "-enzyme-postopt=0"]
        done = self._succeeded(differentiate(llvm=raw)[0])
        if precautions.has_stale_counter(done.stdout):
            self._require(Precaution.KEEP_MORE, True)
            raise BuildError(diagnose.stale_counter(self.title))


@dataclass(frozen=True)
class Assembler(_Tool):
    """Makes an object of Enzyme's text. Its first flag is the CPU."""

    def run(self, arguments: Sequence[str]) -> Done:
        cpu, text, _, _, output = arguments
        return self._succeeded(self._child("assemble", text, output, cpu))


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def _from_clang(done: Done) -> Done:
    return Done(done.args, done.returncode, diagnose.clang_errors(done.stdout))


@functools.cache
def _system_headers(command: tuple[str, ...], choices: tuple[str, ...], is_c: bool) -> list[str]:
    """Where the user's compiler finds the standard headers. The wheel has none."""
    arguments = [*choices, "-E", "-Wp,-v", "-x", "c" if is_c else "c++", os.devnull]
    return re.findall(r"^ (/.*)", toolchain.run([*command, *arguments]).stdout, re.MULTILINE)
