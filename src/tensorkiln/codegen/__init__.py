"""From the loop IR, through LLVM, to object code."""

from tensorkiln.codegen.machine import assembly, llvm_version, object_code
from tensorkiln.codegen.module import llvm_module

__all__ = ["assembly", "llvm_module", "llvm_version", "object_code"]
