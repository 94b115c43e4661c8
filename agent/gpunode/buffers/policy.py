"""Who may have buffers, and of what kind. Pure functions, which raise their refusals."""

from gpunode import strict
from gpunode.buffers import needs
from gpunode.buffers.models import BufferSpec
from gpunode.buffers.record import User
from gpunode.buffers.transfer.order import Endpoint
from gpunode.config import BuffersConfig
from gpunode.errors import Forbidden, Invalid


def check(spec: BufferSpec, user: User, config: BuffersConfig) -> None:
    if 0 in (spec.uid, spec.gid) and not config.allow_root:
        raise Forbidden("a buffer for uid or gid 0 needs buffers.allow_root = true")
    if user.is_among(config.deny_users):
        raise Forbidden(f"{user} is in buffers.deny_users")
    if not user.is_among(config.allow_users):
        raise Forbidden(f"{user} is not in buffers.allow_users")
    if spec.create_persistent and not user.is_among(config.persistent_users):
        raise Forbidden(f"{user} may not create persistent buffers; see buffers.persistent_users")
    check_endpoints(spec, user, config)


def check_endpoints(spec: BufferSpec, user: User, config: BuffersConfig) -> None:
    allowed = endpoints(user, config)
    for name, bucket, _ in needs.endpoints(spec):
        if name not in config.s3:
            raise Invalid(f"unknown S3 endpoint {name!r}; {strict.suggest(name, allowed)}")
        if name not in allowed:
            raise Forbidden(f"{user} is not in buffers.s3.{name}.users")
        if (buckets := allowed[name].buckets) is not None and bucket not in buckets:
            raise Forbidden(f"bucket {bucket} is not in buffers.s3.{name}.buckets")


def limit(user: User, config: BuffersConfig) -> int | None:
    """The most that a user's job and persistent buffers may add up to."""
    limits = config.user_limits
    return limits.get(str(user.uid)) or limits.get(user.name or "") or config.user_limit


def endpoints(user: User, config: BuffersConfig) -> dict[str, Endpoint]:
    return {
        name: Endpoint(
            url=s3.endpoint,
            region=s3.region,
            credentials_file=str(s3.credentials_file) if s3.credentials_file else None,
            buckets=s3.buckets,
        )
        for name, s3 in config.s3.items()
        if user.is_among(s3.users)
    }
