"""How a kernel is spelled for NVIDIA's GPUs."""

from tensorkiln.codegen.gpu.writer import KernelWriter

REGISTERS = {"local_id": "tid", "group_id": "ctaid", "group_count": "nctaid"}


class NvidiaWriter(KernelWriter):
    convention = "ptx_kernel"
    device_scope = "device"

    def attributes(self) -> str:
        """Unless one group is said to be enough, `ptxas` spills to make room for a second."""
        return f'"nvvm.reqntid"="{",".join(map(str, self.group))}" "nvvm.minctasm"="1"'

    def position(self, op: str, axis: int) -> str:
        return self.intrinsic(f"nvvm.read.ptx.sreg.{REGISTERS[op]}.{'xyz'[axis]}", "i32")

    def barrier(self) -> None:
        self.intrinsic("nvvm.barrier.cta.sync.aligned.all", "void", ("i32", "0"))

    def exchange_word(self, word: str, lane: str) -> str:
        every_lane, last_lane = "-1", str(self.target.wave - 1)
        arguments = (("i32", x) for x in (every_lane, word, lane, last_lane))
        return self.intrinsic("nvvm.shfl.sync.idx.i32", "i32", *arguments)
