"""The demo's job: it estimates pi by throwing darts, on the CPU or on a GPU.

    python job.py cpu|gpu SEED FINISH_FILE

It prints a line of JSON for each step, and a last one with a digest of its state once FINISH_FILE
exists. The arithmetic is in integers, so both devices give the same state. It needs only the
standard library, and is a small example of the `application` handshake.
"""

import contextlib
import ctypes
import hashlib
import json
import os
import random
import signal
import sys
import time
from array import array
from pathlib import Path

LANES = 256
DARTS = 16
"""The darts thrown by each lane in each step."""
PACE = 0.04

# Knuth's MMIX generator. A dart's coordinates are two 24-bit fields of its state.
_MULTIPLIER = 6364136223846793005
_INCREMENT = 1442695040888963407

_KERNEL = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry throw_darts(.param .u64 lanes)
{{
    .reg .pred %inside, %more;
    .reg .u32 %lane, %thrown;
    .reg .u64 %base, %at, %state, %hits, %x, %y;
    ld.param.u64 %base, [lanes];
    cvta.to.global.u64 %base, %base;
    mov.u32 %lane, %tid.x;
    mad.wide.u32 %at, %lane, 16, %base;
    ld.global.v2.u64 {{%state, %hits}}, [%at];
    mov.u32 %thrown, 0;
THROW:
    mad.lo.u64 %state, %state, {_MULTIPLIER}, {_INCREMENT};
    shr.u64 %x, %state, 40;
    shr.u64 %y, %state, 16;
    and.b64 %y, %y, 0xFFFFFF;
    mul.lo.u64 %x, %x, %x;
    mad.lo.u64 %x, %y, %y, %x;
    setp.lt.u64 %inside, %x, {1 << 48};
    @%inside add.u64 %hits, %hits, 1;
    add.u32 %thrown, %thrown, 1;
    setp.lt.u32 %more, %thrown, {DARTS};
    @%more bra THROW;
    st.global.v2.u64 [%at], {{%state, %hits}};
    ret;
}}
"""


def first_state(seed: int) -> bytes:
    """Two 64-bit words a lane: its generator, and its count of hits."""
    source = random.Random(seed)
    return array(
        "Q", (word for _ in range(LANES) for word in (source.getrandbits(64), 0))
    ).tobytes()


def digest(state: bytes) -> str:
    return hashlib.sha256(state).hexdigest()


class Cpu:
    def __init__(self, state: bytes) -> None:
        self._words = array("Q", state)

    def step(self) -> None:
        for at in range(0, 2 * LANES, 2):
            state, hits = self._words[at : at + 2]
            for _ in range(DARTS):
                state = (state * _MULTIPLIER + _INCREMENT) % 2**64
                x, y = state >> 40, state >> 16 & 0xFFFFFF
                hits += x * x + y * y < 1 << 48
            self._words[at], self._words[at + 1] = state, hits

    def state(self) -> bytes:
        return self._words.tobytes()

    def close(self) -> None:
        pass


class Gpu:
    """Like `Cpu`, but the working state exists only in GPU memory."""

    def __init__(self, state: bytes) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._size = ctypes.c_size_t(len(state))
        self._device, self._memory = ctypes.c_int(), ctypes.c_uint64()
        context, module, self._kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(self._device), 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuModuleLoadData", ctypes.byref(module), _KERNEL.encode())
        self._call("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"throw_darts")
        self._call("cuMemAlloc_v2", ctypes.byref(self._memory), self._size)
        self._call("cuMemcpyHtoD_v2", self._memory, state, self._size)

    def step(self) -> None:
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(self._memory))
        self._call("cuLaunchKernel", self._kernel, 1, 1, 1, LANES, 1, 1, 0, None, arguments, None)

    def state(self) -> bytes:
        copy = ctypes.create_string_buffer(self._size.value)
        self._call("cuMemcpyDtoH_v2", copy, self._memory, self._size)
        return copy.raw

    def close(self) -> None:
        self._call("cuMemFree_v2", self._memory)
        self._call("cuDevicePrimaryCtxRelease_v2", self._device)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._cuda, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {code}")


def save(file: Path, step: int, state: bytes) -> None:
    file.write_text(json.dumps({"step": step, "state": state.hex()}))
    saved = Path(os.environ["DECAMP_SAVED"])
    saved.touch()
    # Should this save be the last, any step taken now would be taken again after the move.
    while saved.exists():
        time.sleep(0.005)


def main(device: str, seed: str, finish: str) -> None:
    asked: list[int] = []
    signal.signal(signal.SIGUSR1, lambda number, _: asked.append(number))
    file = Path(os.environ["DECAMP_SAVE_DIR"], "state.json")
    step, state = 0, first_state(int(seed))
    if file.exists():
        saved = json.loads(file.read_text())
        step, state = saved["step"], bytes.fromhex(saved["state"])
    process = os.urandom(8).hex()  # Only a restored process still has the same one.
    with contextlib.closing(Gpu(state) if device == "gpu" else Cpu(state)) as darts:
        while not Path(finish).exists():
            darts.step()
            step, state = step + 1, darts.state()
            pi = 4 * sum(array("Q", state)[1::2]) / (step * LANES * DARTS)
            line = {"step": step, "pi": pi, "time": time.time(), "process": process}
            print(json.dumps(line), flush=True)
            time.sleep(PACE)
            if asked:
                asked.clear()
                save(file, step, state)
        print(json.dumps({"digest": digest(darts.state())}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
