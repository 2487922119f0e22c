"""Packs a Tofino build as Stratum takes it for `p4_device_config`: its `BfPipelineConfig`."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PIPES = range(4)
_Field = descriptor_pb2.FieldDescriptorProto
# By message, its fields in the order of their numbers, from 1. The last one repeats.
_SCHEMA = {
    "Profile": {
        "profile_name": _Field.TYPE_STRING,
        "context": _Field.TYPE_BYTES,
        "binary": _Field.TYPE_BYTES,
        "pipe_scope": _Field.TYPE_UINT32,
    },
    "Config": {
        "p4_name": _Field.TYPE_STRING,
        "bfruntime_info": _Field.TYPE_BYTES,
        "profiles": _Field.TYPE_MESSAGE,
    },
}


def _config_type() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="stratum.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), 1):
            message.field.add(name=field, number=number, type=kind, label=_Field.LABEL_OPTIONAL)
        message.field[-1].label = _Field.LABEL_REPEATED
    file.message_type[-1].field[-1].type_name = "Profile"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Config"))


def pack(bfrt: bytes, context: bytes, binary: bytes) -> bytes:
    """One program, on every pipe."""
    profile = {"profile_name": "pipe", "context": context, "binary": binary, "pipe_scope": _PIPES}
    config = _config_type()(p4_name="switchsum", bfruntime_info=bfrt, profiles=[profile])
    return bytes(config.SerializeToString())
