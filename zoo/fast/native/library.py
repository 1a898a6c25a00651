"""The compiled kernels: built on first use, kept on disk, and loaded without importing numba."""

import functools
import hashlib
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from zoo.envs.vec import ends
from zoo.errors import FailureError
from zoo.files import atomic
from zoo.notes import note, say

_FAST = Path(__file__).parent.parent
_DIGEST_SIZE = hashlib.sha256().digest_size
_loaded: list[llvm.ExecutionEngine] = []


@dataclass(frozen=True)
class Processor:
    name: str
    features: str

    @classmethod
    def host(cls) -> "Processor":
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM can't list them on every system
            features = ""
        if "+avx512f" in features:
            features += ",-prefer-256-bit"
        return cls(llvm.get_host_cpu_name(), features)

    def target_machine(self) -> llvm.TargetMachine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(self.name, self.features, opt=3, codemodel="jitdefault", jit=True)


def cache_folders() -> list[Path]:
    """Beside the source, as Python keeps its bytecode, or for a read-only install in the user's cache."""
    folders = [_FAST / "native" / "__pycache__"]
    with suppress(RuntimeError):  # no home folder
        folders.append(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zoo")
    return folders


def _cache_name(processor: Processor) -> str:
    key = hashlib.sha256(f"{processor} {llvm.get_process_triple()} {llvmlite.__version__}".encode())
    native = [_FAST / "native" / name for name in ("compiler.py", "signatures.py", "simd.py", "runtime.ll")]
    for source in (*sorted(_FAST.glob("kernels/*.py")), *native, Path(ends.__file__)):
        key.update(source.read_bytes())
    return f"kernels-{key.hexdigest()[:24]}.bin"


def compile_for(processor: Processor) -> bytes:
    # The compiler optimises once, at the end, so numba need not. The user's own numba settings could break the kernels.
    variables = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    # The current folder may be a download, so the compiler neither runs in it nor imports from it.
    folders = [folder for entry in sys.path if (folder := Path(entry).resolve()) != Path.cwd().resolve()]
    variables |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(map(str, [_FAST.parent.parent, *folders]))}
    variables["LLVMLITE_ENABLE_OPAQUE_POINTERS"] = "1"  # the runtime is written with them; the default from 0.45 on
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "kernels.o")  # not stdout, where anything that Python imports may print
        arguments = ["-P", "-m", "zoo.fast.native.compiler", output, processor.name, processor.features]
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=_FAST,
            env=variables,
            capture_output=True,
            stdin=subprocess.DEVNULL,
        )
        if done.returncode or not output.exists():
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise FailureError(f"the compiler stopped with {cause or f'exit status {done.returncode}'}")
        return output.read_bytes()


def machine_code(processor: Processor, folders: list[Path]) -> bytes:
    """Read the kernels from the first folder that holds them undamaged, or compile them and keep them."""
    paths = [folder / _cache_name(processor) for folder in folders]
    for path in paths:
        with suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(stored[_DIGEST_SIZE:]).digest() == stored[:_DIGEST_SIZE]:
                return stored[_DIGEST_SIZE:]
    say("Compiling the fast engine for this processor. It usually takes under a minute, the first time only.")
    code = compile_for(processor)
    for path in paths:
        with suppress(OSError):
            with atomic(path) as partial:
                partial.write_bytes(hashlib.sha256(code).digest() + code)
            return code
    note("The compiled engine could not be kept for the next run. Set XDG_CACHE_HOME to a folder that you can write.")
    return code


def load(code: bytes) -> None:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), Processor.host().target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _loaded.append(engine)


def library() -> llvm.ExecutionEngine:
    if not _loaded:
        load(machine_code(Processor.host(), cache_folders()))
    return _loaded[0]


@functools.cache
def address_of(name: str) -> int:
    address = library().get_function_address(f"zoo_{name}")
    if not address:
        raise LookupError(f"the compiled code has no kernel {name}")
    return address
