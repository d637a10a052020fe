"""Calls gRPC services on the node's sockets, with messages that have only the fields we read."""

import errno
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from decamp.executors.agent.pods import node_files

Fields = Mapping[str, tuple[int, str]]
"""Each field's number and type, such as `string`, a message's name or `repeated string`."""

_TIMEOUT = 5.0
_OPTIONS = (("grpc.default_authority", "localhost"), ("grpc.max_receive_message_length", 2**24))
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "string": _Field.TYPE_STRING,
    "bool": _Field.TYPE_BOOL,
    "uint32": _Field.TYPE_UINT32,
    "int64": _Field.TYPE_INT64,
}


def declare(messages: Mapping[str, Fields]) -> dict[str, Any]:
    """Make a class for each message. On the wire, a map is a repeated pair of key and value."""
    file = descriptor_pb2.FileDescriptorProto(name="decamp.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            repeated, _, kind = declared.rpartition(" ")
            message.field.add(
                name=field_name,
                number=number,
                label=_Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL,
                type=_SCALARS.get(kind, _Field.TYPE_MESSAGE),
                type_name=None if kind in _SCALARS else f".{kind}",
            )
    classes: dict[str, Any] = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return classes


def call(root: Path, socket: PurePath, method: str, request: Any, answer: Any) -> Any:
    """Make one call, and return an instance of `answer`. It blocks, and fails with `OSError`."""
    with (
        node_files.resolved(root, socket) as path,
        grpc.insecure_channel(f"unix:{path}", _OPTIONS) as channel,
    ):
        try:
            data = channel.unary_unary(method)(request.SerializeToString(), timeout=_TIMEOUT)
        except grpc.RpcError as error:
            cause = f"{method.rpartition('/')[2]}: {error.details()}"
            raise OSError(errno.EIO, cause, str(socket)) from None
    return answer.FromString(data)
