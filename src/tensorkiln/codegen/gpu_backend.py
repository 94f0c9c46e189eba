"""A script that compiles the module on its standard input for a GPU.

Where a GPU back end meets something that it can't select, it ends the process, so it is given one
of its own. This imports nothing else of ours, which keeps its start to a tenth of a second.
"""

import sys

import llvmlite.binding as llvm

SWITCHES = (
    # Local arrays would take shared memory, and need the dispatch packet to find their place in it.
    "-disable-promote-alloca-to-lds",
    # Only a short loop is unrolled, so that a local array that it indexes can be in registers.
    # Unrolling a tile's loop doubles its registers, and triples the compile time.
    "-unroll-threshold=150",
    "-unroll-runtime=false",
    "-unroll-allow-partial=false",
    "-amdgpu-unroll-threshold-local=0",
    "-amdgpu-unroll-threshold-if=0",
)


def compile_module(module: str, triple: str, processor: str, features: str, form: str) -> bytes:
    for switch in SWITCHES:
        llvm.set_option("", switch)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        processor, features, opt=2, reloc="pic", codemodel="small"
    )
    parsed = llvm.parse_assembly(module)
    parsed.verify()
    # Unlike a CPU, a GPU needs the optimizer: it finds each pointer's address space, narrows
    # 64-bit indices, and proves which of the hardware's inputs a kernel can do without.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(parsed, builder)
    if form == "assembly":
        return str(machine.emit_assembly(parsed)).encode()
    return bytes(machine.emit_object(parsed))


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_module(sys.stdin.buffer.read().decode(), *sys.argv[1:]))
