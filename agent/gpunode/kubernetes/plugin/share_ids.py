"""A share's id says whose it is, so the agent's store is the only ledger."""

import re
from hashlib import sha256

_OURS = re.compile(r"k8s-(?P<claim>[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})-[0-9a-f]{12}")


def share_id(claim_uid: str, device: str) -> str:
    """A claim has one share on each of its devices. Both names in full would be too long."""
    return f"k8s-{claim_uid}-{sha256(device.encode()).hexdigest()[:12]}"


def claim_of(share_id: str) -> str | None:
    """The claim's uid, or None for another master's share."""
    match = _OURS.fullmatch(share_id)
    return match["claim"] if match else None
