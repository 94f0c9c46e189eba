"""Has LLVM turn a module into machine code."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tensorkiln.targets import Target

# Strength reduction takes a third of LLVM's time, and the builder has done its hoisting.
# Scheduling and reassociating would reorder a tile that fills the registers, until it spills.
SWITCHES = {"disable-lsr": True, "enable-misched": False, "x86-machine-combiner": False}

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
    with _prepared(module, target) as parsed, _switched(target):
        return bytes(_machine(target).emit_object(parsed))


def assembly(module: str, target: Target) -> str:
    with _prepared(module, target) as parsed, _switched(target):
        return str(_machine(target).emit_assembly(parsed))


def data_layout(target: Target) -> str:
    return str(_machine(target).target_data)


def _is_gpu(target: Target) -> bool:
    return target.architecture in ("amdgcn", "nvptx64")


@contextmanager
def _switched(target: Target) -> Iterator[None]:
    """The switches are global, so they are put back for whoever else uses LLVM in this process."""
    switches = {} if _is_gpu(target) else SWITCHES
    with _switching:
        for name, wanted in switches.items():
            llvm.set_option("", f"-{name}={str(wanted).lower()}")
        try:
            yield
        finally:
            for name, wanted in switches.items():
                llvm.set_option("", f"-{name}={str(not wanted).lower()}")


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def _prepared(module: str, target: Target) -> Any:
    parsed = llvm.parse_assembly(module)
    parsed.data_layout = data_layout(target)
    (_optimize if _is_gpu(target) else _tidy)(parsed, _machine(target))
    return parsed


def _tidy(parsed: Any, machine: Any) -> None:
    """Variables move into registers and unused values go. The builder has done the rest."""
    with (
        llvm.create_pipeline_tuning_options(speed_level=0) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, builder)


def _optimize(parsed: Any, machine: Any) -> None:
    """A GPU needs more: address spaces found, 64-bit indices narrowed, and inputs left unasked."""
    with llvm.create_pipeline_tuning_options(speed_level=2) as options:
        options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
        with (
            llvm.create_pass_builder(machine, options) as builder,
            builder.getModulePassManager() as passes,
        ):
            passes.run(parsed, builder)
