"""Offers a node's fake cards to its kubelet, as NVIDIA's plugin does real ones.

It runs in the kubelet's folder of plugins: device_plugin.py LIBRARY-FOLDER UUID=DEVICE...
The few messages are encoded here, so that nothing has to be generated.
"""

import contextlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

_SOCKET = Path("nvidia-gpu.sock")


def _message(*fields):
    """Each field is its number and a value: text, an encoded message, or True."""
    encoded = bytearray()
    for number, value in fields:
        if value is True:
            encoded += bytes([number << 3, 1])
            continue
        data = value.encode() if isinstance(value, str) else value
        encoded.append(number << 3 | 2)
        size = len(data)
        while size > 127:
            encoded.append(size & 127 | 128)
            size >>= 7
        encoded += bytes([size]) + data
    return bytes(encoded)


def _first_fields(message):
    fields = UnknownFieldSet(Empty.FromString(message))
    return [field.data for field in fields if field.field_number == 1]


class _Plugin:
    def __init__(self, libraries, devices):
        self._libraries, self._devices = libraries, devices

    def serve(self):
        methods = {
            "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list),
            "Allocate": grpc.unary_unary_rpc_method_handler(self._allocate),
        }
        service = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
        server = grpc.server(ThreadPoolExecutor(4), [service])
        server.add_insecure_port(f"unix:{_SOCKET}")
        server.start()
        return server

    def _list(self, _, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        yield _message(*((1, _message((1, card), (2, "Healthy"))) for card in self._devices))
        ended.wait()

    def _allocate(self, request, _):
        wanted = [[card.decode() for card in _first_fields(c)] for c in _first_fields(request)]
        return _message(*((1, self._grant(cards)) for cards in wanted))

    def _grant(self, cards):
        variables = {
            "NVIDIA_VISIBLE_DEVICES": ",".join(cards),
            # The fake needs it. These count among the cards that the container can open.
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(cards)))),
        }
        libraries = [f"{self._libraries}/lib{name}.so.1" for name in ("cuda", "nvidia-ml")]
        devices = ["/dev/nvidiactl", *(self._devices[card] for card in cards)]
        return _message(
            *((1, _message((1, name), (2, value))) for name, value in variables.items()),
            *((2, _message((1, path), (2, path), (3, True))) for path in libraries),
            *((3, _message((1, path), (2, path), (3, "rw"))) for path in devices),
        )


def main(libraries, *cards):
    plugin = _Plugin(libraries, dict(card.split("=") for card in cards))
    request = _message((1, "v1beta1"), (2, _SOCKET.name), (3, "nvidia.com/gpu"))
    while True:
        server = plugin.serve()
        with contextlib.suppress(grpc.RpcError), grpc.insecure_channel("unix:kubelet.sock") as to:
            to.unary_unary("/v1beta1.Registration/Register")(request, timeout=10)
            while _SOCKET.exists():  # A kubelet that starts removes it.
                time.sleep(1)
        server.stop(0).wait()
        time.sleep(0.5)


if __name__ == "__main__":
    main(*sys.argv[1:])
