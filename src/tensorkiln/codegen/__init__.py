"""From the loop IR, through LLVM, to object code."""

from tensorkiln.codegen.machine import (
    assembly,
    linked_object_code,
    llvm_version,
    object_code,
    quick_object_code,
)
from tensorkiln.codegen.module import Module, llvm_module
