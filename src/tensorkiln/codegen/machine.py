"""Has LLVM turn a module into machine code."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tensorkiln.codegen import gpu_backend
from tensorkiln.errors import UnsupportedError
from tensorkiln.targets import Target

# Strength reduction takes a third of LLVM's time, and the builder has done its hoisting.
# Scheduling and reassociating would reorder a tile that fills the registers, until it spills.
SWITCHES = {"disable-lsr": True, "enable-misched": False, "x86-machine-combiner": False}

EFFORT = 1  # kernels are as fast as at 2, and take a sixth less time to compile

# What the GPU back ends are told besides. Whole registers for 16-bit values are what every
# disassembler and emulator knows. PTX gets the oldest version that has the processor, by default.
GPU_FEATURES = {"amdgpu": "-real-true16", "cuda": ""}

_switching = threading.Lock()

# A fork waits for LLVM to finish its call, or the child could never compile. The last lock here is
# taken first.
for _lock in (llvm.ffi.lib._lock._lock, _switching):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def llvm_version() -> str:
    return ".".join(map(str, llvm.llvm_version_info))


def object_code(module: str, target: Target) -> bytes:
    if target.kind in GPU_FEATURES:
        return _for_gpu(module, target, "object")
    machine = _machine(target, EFFORT)
    with _prepared(module, machine) as parsed, _as_written():
        return bytes(machine.emit_object(parsed))


def quick_object_code(module: str, target: Target) -> bytes:
    """For long code whose speed hardly matters. LLVM makes it in a tenth of the time."""
    machine = _machine(target, effort=0 if target.architecture == "x86_64" else EFFORT)
    with _prepared(module, machine) as parsed, _as_written():
        return bytes(machine.emit_object(parsed))


def assembly(module: str, target: Target) -> str:
    if target.kind in GPU_FEATURES:
        return _for_gpu(module, target, "assembly").decode()
    machine = _machine(target, EFFORT)
    with _prepared(module, machine) as parsed, _as_written():
        return str(machine.emit_assembly(parsed))


def data_layout(target: Target) -> str:
    return str(_machine(target, EFFORT).target_data)


def _for_gpu(module: str, target: Target, form: str) -> bytes:
    machine = target.triple, target.cpu, GPU_FEATURES[target.kind]
    done = subprocess.run(
        [sys.executable, "-P", gpu_backend.__file__, *machine, form],
        input=module.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip() or f"status {done.returncode}"
        raise UnsupportedError(f"LLVM failed to compile kernels for {target.name}:\n{reason}")
    return done.stdout


@contextmanager
def _as_written() -> Iterator[None]:
    """The switches are global, so they are put back for whoever else uses LLVM in this process."""
    with _switching:
        for name, wanted in SWITCHES.items():
            llvm.set_option("", f"-{name}={str(wanted).lower()}")
        try:
            yield
        finally:
            for name, wanted in SWITCHES.items():
                llvm.set_option("", f"-{name}={str(not wanted).lower()}")


@cache
def _machine(target: Target, effort: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=effort, reloc="pic", codemodel="small"
    )


def _prepared(module: str, machine: Any) -> Any:
    """Variables move into registers and unused values go. The builder has done the rest."""
    parsed = llvm.parse_assembly(module)
    parsed.data_layout = str(machine.target_data)
    with (
        llvm.create_pipeline_tuning_options(speed_level=0) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, builder)
    return parsed
