"""What the jobs of the library's tests call CUDA with."""

import ctypes
import struct

MIB = 2**20
READ_WRITE = struct.pack("=iii", 1, 0, 3)
PLAIN = struct.pack("=iiii16x", 1, 0, 1, 0)

driver = ctypes.CDLL("libcuda.so.1")


class CudaError(Exception):
    pass


def call(name, *arguments):
    """Look a function up as the CUDA runtime does, and call it with whole words."""
    found, why = ctypes.c_void_p(), ctypes.c_int()
    driver.cuGetProcAddress_v2(name.encode(), ctypes.byref(found), 13000, 0, ctypes.byref(why))
    words = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    function = ctypes.CFUNCTYPE(ctypes.c_int)(found.value)
    if code := function(*words):
        raise CudaError(code)


def get(name, *arguments):
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


def start():
    """Once in each thread."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", get("cuDevicePrimaryCtxRetain", 0))


def allocate(size):
    return get("cuMemAlloc", size)


def map_segment(*sizes):
    """Map pieces side by side, as expandable segments do. Return where, and the handles."""
    first = at = get("cuMemAddressReserve", sum(sizes), 0, 0, 0)
    handles = [get("cuMemCreate", size, PLAIN, 0) for size in sizes]
    for size, handle in zip(sizes, handles, strict=True):
        call("cuMemMap", at, size, 0, handle, 0)
        at += size
    call("cuMemSetAccess", first, sum(sizes), READ_WRITE, 1)
    return first, handles


def write(address, data):
    call("cuMemcpyHtoD", address, data, len(data))


def read(address, size):
    data = ctypes.create_string_buffer(size)
    call("cuMemcpyDtoH", data, address, size)
    return data.raw


class IpcHandle(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64 * 8),)


def share(address):
    handle = IpcHandle()
    call("cuIpcGetMemHandle", ctypes.byref(handle), address)
    return bytes(handle).hex()


def open_shared(handle):
    return get("cuIpcOpenMemHandle", IpcHandle.from_buffer_copy(bytes.fromhex(handle)), 1)
