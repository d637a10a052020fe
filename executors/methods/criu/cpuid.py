"""Asks CPUID how much register state this x86-64 processor has, as nothing else reports it."""

import ctypes
import mmap
from functools import cache

_XSAVE_LEAF = 0xD
_LEGACY_AREA_AND_HEADER = 576
_FIRST_EXTENDED_COMPONENT = 2

# void cpuid(uint32_t leaf, uint32_t subleaf, uint32_t registers[3])
_CPUID = bytes.fromhex(
    "53"  # push %rbx
    "89f8"  # mov %edi, %eax
    "89f1"  # mov %esi, %ecx
    "4889d7"  # mov %rdx, %rdi
    "0fa2"  # cpuid
    "8907"  # mov %eax, (%rdi)
    "895f04"  # mov %ebx, 4(%rdi)
    "894f08"  # mov %ecx, 8(%rdi)
    "5b"  # pop %rbx
    "c3"  # ret
)


@cache
def xsave_size(mask: int, compact: bool) -> int:
    """The bytes that XSAVE, or XSAVEC if `compact`, may write for the components in `mask`."""
    supported, enabled_size, _ = _ask(0)
    end = _LEGACY_AREA_AND_HEADER
    for component in range(_FIRST_EXTENDED_COMPONENT, mask.bit_length()):
        if (mask & supported) >> component & 1:
            size, offset, flags = _ask(component)
            if compact:
                offset = end + (-end % 64 if flags & 2 else 0)
            end = max(end, offset + size)
    return min(end, enabled_size)  # The kernel may have left some components switched off.


@cache
def _ask(subleaf: int) -> tuple[int, ...]:
    registers = (ctypes.c_uint32 * 3)()
    protection = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    with mmap.mmap(-1, len(_CPUID), mmap.MAP_PRIVATE, protection) as code:
        code.write(_CPUID)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)
        signature(ctypes.addressof(ctypes.c_char.from_buffer(code)))(
            _XSAVE_LEAF, subleaf, registers
        )
    return tuple(registers)
