"""Lists the names that users' programs depend on."""

from typing import get_args, get_origin

import msgspec

from gpunode.config import Config


def config_keys(model=Config, prefix=""):
    for field in msgspec.structs.fields(model):
        is_named = get_origin(field.type) is dict
        kind = get_args(field.type)[1] if is_named else field.type
        if hasattr(kind, "__struct_fields__"):
            yield from config_keys(kind, f"{prefix}{field.name}{'.NAME' * is_named}.")
        else:
            yield prefix + field.name
