"""The process that loads the wheels. It is run as a script, and imports nothing of jaxsplice's.

child.py WHEELS load
child.py WHEELS clang SECONDS SOURCE OUTPUT FLAG...
child.py WHEELS encode SECONDS TEXT OUTPUT
child.py WHEELS assemble SECONDS TEXT OUTPUT CPU
"""

import importlib
import importlib.util
import resource
import signal
import sys
from pathlib import Path
from types import ModuleType

# The file in memory that the entry point compiles, after some includes of its own.
_OWN_SOURCE = "/enzyme_call/source.cpp"


def _enzyme(wheels: str) -> ModuleType:
    """Loads the extension by its path, as its package would import JAX."""
    path = Path(wheels, "enzyme_ad", "jax", "enzyme_call.so")
    spec = importlib.util.spec_from_file_location("enzyme_call", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _llvm(wheels: str) -> ModuleType:
    sys.path.append(wheels)
    return importlib.import_module("llvmlite.binding")


def clang(wheels: str, source: str, output: str, *flags: str) -> None:
    """Compiles with the flags of `clang -cc1`, runs Enzyme, and writes LLVM's text.

    Every function becomes internal, so only those marked `used` are sure to be left.
    """
    enzyme = _enzyme(wheels)
    arguments = ["-remap-file", f"{_OWN_SOURCE};{source}", *flags]
    enzyme.compile_to_llvm(output, "", "", [], [], arguments, enzyme.Language.CPP, False, "")


def encode(wheels: str, text: str, output: str) -> None:
    """Writes LLVM's text as bitcode, which is all that Clang can link."""
    module = _llvm(wheels).parse_assembly(Path(text).read_text(encoding="utf-8"))
    Path(output).write_bytes(module.as_bitcode())


def assemble(wheels: str, text: str, output: str, cpu: str) -> None:
    """Optimises LLVM's text for a CPU, and writes an object."""
    llvm = _llvm(wheels)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = ""
    if cpu == "native":
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    module = llvm.parse_assembly(Path(text).read_text(encoding="utf-8"))
    module.verify()
    machine = llvm.Target.from_triple(module.triple).create_target_machine(
        cpu=cpu, features=features, opt=3, reloc="pic", codemodel="small"
    )
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    Path(output).write_bytes(machine.emit_object(module))


def main(wheels: str, action: str, seconds: str = "0", *arguments: str) -> None:
    # The limit is the child's own, so that it holds even if the parent is killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, float(seconds))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if action == "load":
        _enzyme(wheels)
        _llvm(wheels)
    elif action == "clang":
        clang(wheels, *arguments)
    elif action == "encode":
        encode(wheels, *arguments)
    else:
        assemble(wheels, *arguments)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
