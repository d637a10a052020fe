"""Computes on the fake driver, with more GPU memory than its pod may have of the host's."""

import ctypes

import witness

cuda = ctypes.CDLL("libcuda.so.1")
cuda.fakeAllocate(ctypes.c_uint64(2**29))
for step in witness.steps():
    witness.tell(step, cuda.fakeCompute())
