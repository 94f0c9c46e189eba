"""Has LLVM turn a module into machine code."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tensorkiln.targets import Target


def llvm_version() -> str:
    return ".".join(map(str, llvm.llvm_version_info))


def object_code(module: str, target: Target) -> bytes:
    machine = _machine(target)
    with _prepared(module, machine) as parsed:
        return bytes(machine.emit_object(parsed))


def assembly(module: str, target: Target) -> str:
    machine = _machine(target)
    with _prepared(module, machine) as parsed:
        return str(machine.emit_assembly(parsed))


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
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
