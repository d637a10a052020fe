"""The process that calls CUDA's checkpoint API. Most calls have no timeout, but it can be killed.

It runs as a script under `python -I -S`. Each line in is a call and the pids to make it on, all at
once. Each line out holds a result code, its text and a value for each pid.
"""

import ctypes
import json
import sys
import threading
import uuid
from typing import Any

Result = tuple[int, str, int]


class _LockArguments(ctypes.Structure):
    _fields_ = (("timeout_ms", ctypes.c_uint32), ("reserved", ctypes.c_char * 60))


class _RestoreArguments(ctypes.Structure):
    _fields_ = (
        ("pairs", ctypes.c_char_p),
        ("count", ctypes.c_uint32),
        ("reserved", ctypes.c_char * 52),
    )


def _argument(request: dict[str, Any]) -> Any:
    match request["call"]:
        case "GetState" | "GetRestoreThreadId":
            return ctypes.c_int()
        case "Lock":
            return _LockArguments(timeout_ms=round(request["timeout"] * 1000))
        case "Restore" if pairs := request["map"]:
            gpus = (gpu.removeprefix("GPU-") for pair in pairs.items() for gpu in pair)
            return _RestoreArguments(b"".join(uuid.UUID(gpu).bytes for gpu in gpus), len(pairs))
    return ctypes.create_string_buffer(64)


def _serve(cuda: ctypes.CDLL, request: dict[str, Any]) -> list[Result]:
    function = getattr(cuda, f"cuCheckpointProcess{request['call']}")
    results: dict[int, Result] = {}

    def call(pid: int) -> None:
        argument, text = _argument(request), ctypes.c_char_p()
        code = function(pid, ctypes.byref(argument))
        cuda.cuGetErrorString(code, ctypes.byref(text))
        value = argument.value if isinstance(argument, ctypes.c_int) else 0
        results[pid] = code, (text.value or b"unknown error").decode(), value

    # One process inside a collective waits for its peers, so none may be locked before the others.
    threads = [threading.Thread(target=call, args=(pid,)) for pid in request["pids"]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[pid] for pid in request["pids"]]


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuInit(0)  # Without persistence mode, a restore needs the GPUs to be awake.
    for line in sys.stdin:
        print(json.dumps(_serve(cuda, json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
