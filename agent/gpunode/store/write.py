"""The terms that a caller attaches to a change."""

from dataclasses import dataclass

from gpunode.config import TokenConfig, VolumeAction
from gpunode.errors import Forbidden, StaleEpoch, StaleGeneration


@dataclass(frozen=True)
class Write:
    caller: str = "gpunode"
    fenced: bool = False  # whether the caller's epoch counts
    epoch: int | None = None
    if_match: int | None = None
    dry_run: bool = False
    wait: float = 0.0
    limits: TokenConfig | None = None

    def require_permission(self, action: VolumeAction, pool: str | None) -> None:
        """`pool` is None for a volume that does not exist."""
        limits = self.limits
        if limits and (action not in limits.actions or pool not in (None, *limits.pools)):
            place = f" in pool {pool}" if pool else ""
            raise Forbidden(f"the token {self.caller} may not {action} volumes{place}")

    def require_epoch(self, stored: int | None) -> None:
        if self.fenced and stored is not None and (self.epoch is None or self.epoch < stored):
            sent = "none" if self.epoch is None else self.epoch
            raise StaleEpoch(
                f"{self.caller} has written with epoch {stored} and this request has {sent}; "
                "a newer master has taken over",
                epoch=stored,
            )

    def require_generation(self, current: int | None) -> None:
        if self.if_match is not None and self.if_match != current:
            state = "does not exist" if current is None else f"is at generation {current}"
            raise StaleGeneration(
                f"If-Match names generation {self.if_match}, but the resource {state}",
                generation=current,
            )


BY_AGENT = Write()
