"""The kubelet's gRPC messages, built at import. Only field numbers and types must match its own."""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory  # type: ignore[import-untyped]

Message = Any

REGISTRATION = "/pluginregistration.Registration"
DRA = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
HEALTH = "/v1alpha1.DRAResourceHealth"

# Fields are numbered from 1, in order. On the wire a map is a list of keys with values, and an
# enum is an integer.
_MESSAGES = {
    "Empty": [],
    "PluginInfo": ["string type", "string name", "string endpoint", "repeated string versions"],
    "RegistrationStatus": ["bool is_registered", "string error"],
    "Claim": ["string namespace", "string uid", "string name"],
    "Claims": ["repeated Claim claims"],
    "Device": [
        "repeated string requests",
        "string pool",
        "string device",
        "repeated string cdi_ids",
        "string share_id",
    ],
    "Prepared": ["repeated Device devices", "string error"],
    "PreparedEntry": ["string uid", "Prepared result"],
    "PrepareAnswer": ["repeated PreparedEntry claims"],
    "Unprepared": ["string error"],
    "UnpreparedEntry": ["string uid", "Unprepared result"],
    "UnprepareAnswer": ["repeated UnpreparedEntry claims"],
    "DeviceId": ["string pool", "string device"],
    "DeviceHealth": ["DeviceId id", "int32 health", "int64 time"],
    "HealthReport": ["repeated DeviceHealth devices"],
}


def _build() -> dict[str, Message]:
    file = descriptor_pb2.FileDescriptorProto(name="gpunode_kubelet.proto", syntax="proto3")
    for name, declarations in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, declaration in enumerate(declarations, start=1):
            *repeated, kind, field_name = declaration.split()
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            typing = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field_name, number=number, label=label, **typing)
    return dict(message_factory.GetMessages([file]))


_built = _build()
Empty = _built["Empty"]
PluginInfo = _built["PluginInfo"]
RegistrationStatus = _built["RegistrationStatus"]
Claims = _built["Claims"]
PrepareAnswer = _built["PrepareAnswer"]
UnprepareAnswer = _built["UnprepareAnswer"]
HealthReport = _built["HealthReport"]
