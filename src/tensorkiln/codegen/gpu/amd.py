"""How a kernel is spelled for AMD's GPUs."""

import math

from tensorkiln.codegen.gpu.writer import KernelWriter
from tensorkiln.codegen.writer import quoted

PRIVATE, CONSTANT = "addrspace(5)", "addrspace(4)"


class AmdWriter(KernelWriter):
    convention = "protected amdgpu_kernel"
    device_scope = "agent"
    # Atomics on the device's own memory are single instructions, and on any other they are loops.
    atomic_hints = ", !amdgpu.no.fine.grained.memory !{}, !amdgpu.no.remote.memory !{}"
    # LLVM would write version 6, which needs ROCm 6.4.
    module_flags = (
        "!llvm.module.flags = !{!0}",
        '!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}',
    )

    def attributes(self) -> str:
        """The arguments' names and types go into the code object's metadata."""
        threads, parameters = math.prod(self.group), self.kernel.parameters
        sizes = ", ".join(f"i32 {size}" for size in self.group)
        names = ", ".join("!" + quoted(parameter.detail) for parameter in parameters)
        types = ", ".join("!" + quoted(str(parameter.type)) for parameter in parameters)
        return (
            f'"amdgpu-flat-work-group-size"="{threads},{threads}" "uniform-work-group-size"="true" '
            f"!reqd_work_group_size !{{{sizes}}} "
            f"!kernel_arg_name !{{{names}}} !kernel_arg_type !{{{types}}}"
        )

    def stack_slot(self, what: str) -> str:
        slot, name = super().stack_slot(f"{what}, {PRIVATE}"), "%" + self.fresh()
        self.entry.append(f"  {name} = addrspacecast ptr {PRIVATE} {slot} to ptr")
        return name

    def position(self, op: str, axis: int) -> str:
        if op == "local_id" and self.group[axis] == 1:
            return "0"
        if op != "group_count":
            unit = "workitem" if op == "local_id" else "workgroup"
            return self.intrinsic(f"amdgcn.{unit}.id.{'xyz'[axis]}", "i32")
        # No register has the counts. They are the first of the arguments that the runtime adds.
        hidden = self.intrinsic("amdgcn.implicitarg.ptr", f"ptr {CONSTANT}")
        count = self.make(f"getelementptr inbounds i32, ptr {CONSTANT} {hidden}, i64 {axis}")
        return self.make(f"load i32, ptr {CONSTANT} {count}, align 4, !invariant.load !{{}}")

    def barrier(self) -> None:
        """The instruction only waits for the other waves. The fences wait for memory."""
        self.do('fence syncscope("workgroup") release')
        self.intrinsic("amdgcn.s.barrier", "void")
        self.do('fence syncscope("workgroup") acquire')

    def exchange_word(self, word: str, lane: str) -> str:
        in_bytes = self.make(f"shl i32 {lane}, 2")
        return self.intrinsic("amdgcn.ds.bpermute", "i32", ("i32", in_bytes), ("i32", word))
