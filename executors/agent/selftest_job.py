"""The job of a node's self-test. It exits with 0 if its memory, and its GPU's, came through a move.

It runs as a script under `python -I -S`, so it imports nothing of ours.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

_SIZE = 8 * 1024**2
"""The least that the library tracks."""
_TIMEOUT = 600


def _keep_on_gpu(data: bytes) -> Callable[[], bytes]:
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {code}")

    def read() -> bytes:
        copy = ctypes.create_string_buffer(len(data))
        call("cuMemcpyDtoH_v2", copy, memory, size)
        return copy.raw

    device, context = ctypes.c_int(), ctypes.c_void_p()
    memory, size = ctypes.c_uint64(), ctypes.c_size_t(len(data))
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), size)
    call("cuMemcpyHtoD_v2", memory, data, size)
    return read


def main() -> None:
    folder, data = Path(os.environ["DECAMP_SAVE_DIR"]), os.urandom(_SIZE)
    kept = bytearray(data)
    read = _keep_on_gpu(data) if os.environ["CUDA_VISIBLE_DEVICES"] else lambda: bytes(kept)
    (folder / "ready").touch()
    give_up = time.monotonic() + _TIMEOUT
    while not (folder / "moved").exists() and time.monotonic() < give_up:
        time.sleep(0.01)
    sys.exit(0 if read() == data else "its memory had changed")


if __name__ == "__main__":
    main()
