"""What the agent remembers about its GPUs across restarts, and the rules for updating it.

It is one record of the store, so the fault counts and the place in the log never disagree.
Nothing here touches the host or a clock.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from gpunode.config import XidClass
from gpunode.gpus.health import xids
from gpunode.gpus.health.log_lines import Fault
from gpunode.gpus.models import HealthEvent, Telemetry
from gpunode.gpus.sample import Card

MAX_HISTORY = 500
_MAX_UNKNOWN_CODES = 16
# Reports of one code with no longer pause between them are one burst.
_BURST_PAUSE = timedelta(seconds=30)
_ACTIONS_THAT_A_RESET_ENDS = ("reset", "drain_and_reset", "bus_reset")


class Tally(Struct, kw_only=True):
    """The occurrences of one code on one device. Serials order them against clears and resets."""

    first_seen: datetime
    last_seen: datetime
    last_report: datetime  # also of a report that was not counted
    count: int = 0
    serial: int = 0
    fatal_serial: int = 0  # of the last occurrence that the log called fatal
    text: str = ""
    burst: dict[str, int] = {}  # reports in the current burst, by source


class KnownCard(Struct, kw_only=True):
    card: Card  # as last sampled
    lost: str | None = None  # the evidence, while it is
    most_nvlinks: int = 0
    sampled_at_serial: int = 0
    reset_through_serial: int = 0
    cleared_through_serial: int = 0
    reasons_since: dict[str, datetime] = {}

    @property
    def address(self) -> str:
        return self.card.pci_bus_id or self.card.uuid


class Journal(Struct, kw_only=True):
    machine_id: str | None = None
    boot_id: str | None = None
    log_position: int = 0
    serial: int = 0
    cards: dict[str, KnownCard] = {}  # by UUID
    # By PCI address, as the log may speak of a card before NVML has named it.
    xids: dict[str, dict[int, Tally]] = {}
    sxids: dict[int, Tally] = {}
    history: list[HealthEvent] = []
    released_until: datetime | None = None

    def resumed(self, machine_id: str | None, boot_id: str | None) -> "Journal":
        """A reboot ends the faults. On a cloned disk, the cards were never this machine's."""
        if machine_id != self.machine_id:
            return Journal(machine_id=machine_id, boot_id=boot_id)
        if boot_id == self.boot_id:
            return self
        cards = {
            uuid: KnownCard(
                card=known.card.without_readings(),
                lost=known.lost,
                reasons_since=known.reasons_since,
            )
            for uuid, known in self.cards.items()
        }
        return Journal(machine_id=machine_id, boot_id=boot_id, cards=cards, history=self.history)

    def note(self, event: HealthEvent) -> None:
        self.history.append(event)
        del self.history[:-MAX_HISTORY]

    def card_at(self, address: str) -> KnownCard | None:
        return next((known for known in self.cards.values() if known.address == address), None)

    def count(self, fault: Fault, time: datetime, overrides: Mapping[int, XidClass]) -> None:
        """Each source reports each fault, so a burst counts as often as its fullest source says."""
        tallies = self.sxids if fault.is_switch else self.xids.setdefault(fault.address, {})
        code = _bounded_code(fault.code, tallies, overrides)
        tally = tallies.setdefault(code, Tally(first_seen=time, last_seen=time, last_report=time))
        if not tally.burst or time - tally.last_report > _BURST_PAUSE:
            tally.burst = {}
            self._note_burst(fault, time, overrides)
        reports = tally.burst.get(fault.source, 0) + 1
        if reports > max(tally.burst.values(), default=0):
            tally.count, tally.last_seen = tally.count + 1, max(tally.last_seen, time)
        tally.burst[fault.source], tally.last_report = reports, max(tally.last_report, time)
        # Even a report that looks like a duplicate makes the fault stand, in case it is none.
        tally.serial = self.serial = self.serial + 1
        if fault.is_fatal:
            tally.fatal_serial = tally.serial
        if fault.is_fatal or not tally.fatal_serial:
            tally.text = fault.text or tally.text

    def take_sample(self, cards: Sequence[Card], missing_because: str, time: datetime) -> None:
        """Every known card that is not among `cards` is lost, unless another has its place."""
        for card in cards:
            self._take_card(card, time)
        present = {card.uuid for card in cards}
        addresses = {card.pci_bus_id for card in cards}
        for uuid in self.cards.keys() - present:
            if self.cards[uuid].address in addresses:
                self.forget(uuid, "another card has taken its place", time)
            else:
                self.cards[uuid].lost = missing_because

    def clear(self, uuid: str, by: str, time: datetime) -> None:
        known = self.cards[uuid]
        if known.lost:
            self.forget(uuid, f"cleared by {by}", time)
            return
        known.cleared_through_serial, known.most_nvlinks = self.serial, 0
        self._end_bursts(known)
        self.note(HealthEvent(time=time, uuid=uuid, kind="cleared", detail=f"by {by}"))

    def forget(self, uuid: str, why: str, time: datetime) -> None:
        self.xids.pop(self.cards.pop(uuid).address, None)
        self.note(HealthEvent(time=time, uuid=uuid, kind="forgotten", detail=why))

    def _take_card(self, card: Card, time: datetime) -> None:
        known = self.cards.setdefault(card.uuid, KnownCard(card=card))
        if evidence := _reset_evidence(known.card.telemetry, card.telemetry):
            # A fault after the last sample may have come after the reset too, so it stands.
            known.reset_through_serial = known.sampled_at_serial
            self._end_bursts(known)
            self.note(HealthEvent(time=time, uuid=card.uuid, kind="reset", detail=evidence))
        if known.lost and (fall := self.xids.get(known.address, {}).get(xids.OFF_THE_BUS)):
            fall.serial = 0  # it is back on the bus
        # One failed query must not part a card from its faults.
        known.card = replace(card, pci_bus_id=card.pci_bus_id or known.card.pci_bus_id)
        known.lost, known.sampled_at_serial = None, self.serial
        active = card.telemetry and card.telemetry.nvlinks_active
        known.most_nvlinks = max(known.most_nvlinks, active or 0)

    def _end_bursts(self, known: KnownCard) -> None:
        for tally in self.xids.get(known.address, {}).values():
            tally.burst = {}

    def _note_burst(self, fault: Fault, time: datetime, overrides: Mapping[int, XidClass]) -> None:
        if fault.is_switch:
            name, uuid, advice = "sxid", None, "reboot" if fault.is_fatal else "ignore"
            detail = f"{fault.address}: {fault.text}"
        else:
            known = self.card_at(fault.address)
            name, uuid = "xid", known.card.uuid if known else None
            advice = xids.classify(fault.code, overrides, logged_as_fatal=fault.is_fatal)
            detail = fault.text or xids.meaning(fault.code)
        self.note(
            HealthEvent(
                time=time,
                uuid=uuid,
                kind="logged",
                code=f"{name}_{fault.code}",
                advice=None if advice == "ignore" else advice,
                detail=detail,
            )
        )


def _bounded_code(
    code: int, tallies: Mapping[int, Tally], overrides: Mapping[int, XidClass]
) -> int:
    if code in tallies or xids.is_known(code, overrides):
        return code
    unknown = sum(not xids.is_known(other, overrides) for other in tallies)
    return code if unknown < _MAX_UNKNOWN_CODES else xids.OTHER


def _reset_evidence(before: Telemetry | None, now: Telemetry | None) -> str | None:
    """NVML has no word for "was reset", so it is read from what a reset changes."""
    if before is None or now is None:
        return None
    if before.recovery_action in _ACTIONS_THAT_A_RESET_ENDS and now.recovery_action == "none":
        return "the driver no longer asks for a reset"
    # Without persistence mode the counter also restarts whenever the last client leaves.
    is_telling = before.persistence_mode and now.persistence_mode
    if is_telling and now.energy is not None and now.energy < (before.energy or 0):
        return "the energy counter has restarted"
    return None
