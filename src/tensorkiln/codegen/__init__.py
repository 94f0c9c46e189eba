"""From the loop IR, through LLVM, to object code."""

from tensorkiln.codegen.machine import assembly, llvm_version, object_code, quick_object_code
from tensorkiln.codegen.module import Module, llvm_module

__all__ = ["Module", "assembly", "llvm_module", "llvm_version", "object_code", "quick_object_code"]
