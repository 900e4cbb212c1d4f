"""The few messages of Caffe's protobuf schema that its weights and solver files need."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# message: {field: (number, type)}. A leading * marks a repeated field.
MESSAGES = {
    "Shape": {"*dim": (1, "int64")},
    "Blob": {
        "num": (1, "int32"),
        "channels": (2, "int32"),
        "height": (3, "int32"),
        "width": (4, "int32"),
        "*data": (5, "float"),
        "shape": (7, "Shape"),
        "*double_data": (8, "double"),
    },
    "Layer": {"name": (1, "string"), "*blobs": (7, "Blob")},
    "LayerOf2014": {"name": (4, "string"), "*blobs": (6, "Blob")},
    "Net": {"*layers": (2, "LayerOf2014"), "*layer": (100, "Layer")},
}


def message_class(name: str, messages: dict[str, dict[str, tuple[int, str]]]) -> Any:
    """The protobuf class of the message `name`, among `messages` written as in `MESSAGES`."""
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", syntax="proto2")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name.lstrip("*"), number=number)
            repeated = field_name.startswith("*")
            field.label = field_type.LABEL_REPEATED if repeated else field_type.LABEL_OPTIONAL
            if kind in messages:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


@cache
def net_message() -> Any:
    """The protobuf class of a .caffemodel: Caffe's NetParameter, with names and blobs only."""
    return message_class("Net", MESSAGES)
