"""Machine code for a kernel. Only the host imports this, and only for a kernel not in the cache."""

import re
import threading
from functools import cache

from llvmlite import binding

from replicasim._native import loops, product_loops
from replicasim._native.kernel import AnyKernel, Kernel
from replicasim._native.processor import InstructionSet

_TRIPLE = "x86_64-unknown-linux-gnu"
_CPUS = {
    InstructionSet.AVX2: ("x86-64-v3", ""),
    InstructionSet.AVX512: ("x86-64-v4", ""),
    InstructionSet.AVX512_BF16: ("x86-64-v4", "+avx512bf16"),
    InstructionSet.AMX: ("x86-64-v4", "+amx-tile,+amx-bf16"),
}
_LOCK = threading.Lock()


def machine_code(kernel: AnyKernel, instructions: InstructionSet) -> bytes:
    """A function that starts at the first byte, and runs at any address on a cache line."""
    with _LOCK:
        machine = _machine(instructions)
        text = (
            loops.llvm_text(kernel)
            if isinstance(kernel, Kernel)
            else product_loops.llvm_text(instructions)
        )
        module = binding.parse_assembly(text)
        module.verify()
        # With its constants moved to the end of the code, the assembler leaves nothing to link.
        assembly = re.sub(r"\.section\s+\.rodata.*", ".text 1", machine.emit_assembly(module))
        quoted = assembly.replace("\\", "\\5C").replace('"', "\\22").replace("\n", "\\0A")
        assembled = machine.emit_object(binding.parse_assembly(f'module asm "{quoted}"'))
        sections = {
            section.name(): section.data()
            for section in binding.ObjectFileRef.from_data(assembled).sections()
        }
    if b".rela.text" in sections:
        raise RuntimeError("A generated kernel needs a linker. Set native_kernels=False.")
    return bytes(sections[b".text"])


@cache
def _machine(instructions: InstructionSet) -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(_TRIPLE)
    return target.create_target_machine(*_CPUS[instructions], opt=1, reloc="pic", codemodel="small")
