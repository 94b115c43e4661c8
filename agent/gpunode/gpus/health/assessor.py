"""Brings the latest report and the journal together into each card's health."""

from collections import deque
from datetime import UTC, datetime, timedelta

from gpunode.conditions import Condition
from gpunode.config import HealthConfig
from gpunode.gpus.absence import NO_GPU
from gpunode.gpus.discovery import RELEASED, Report
from gpunode.gpus.health import checks, verdict
from gpunode.gpus.health.checks import Finding
from gpunode.gpus.health.journal import Journal, KnownCard
from gpunode.gpus.models import Health, HealthEvent, Telemetry

STARTING = Condition("starting", "the first discovery is not done")


class Assessor:
    def __init__(self, journal: Journal, config: HealthConfig) -> None:
        self.config = config
        self.report = Report(absence=STARTING)
        self._journal = journal
        self._reported_at = datetime.now(UTC)
        self._readings: dict[str, deque[tuple[datetime, Telemetry]]] = {}
        self._polled: dict[str, list[Finding]] = {}

    def take(self, report: Report, now: datetime) -> None:
        self.report, self._reported_at = report, now
        cards = report.sample.cards if report.sample else []
        if report.sample or report.absence == NO_GPU:
            errors = set(report.sample.unreadable.values()) if report.sample else set()
            cause = f" ({', '.join(sorted(errors))})" if errors else ""
            self._journal.take_sample(cards, f"NVML no longer reports this card{cause}", now)
        self._readings = {card.uuid: self._readings.get(card.uuid, deque()) for card in cards}
        self._polled = {}
        for card in cards:
            readings = self._readings[card.uuid]
            while len(readings) > 1 and now - readings[0][0] > timedelta(
                seconds=self.config.window
            ):
                readings.popleft()
            earlier = [telemetry for _, telemetry in readings]
            most_nvlinks = self._journal.cards[card.uuid].most_nvlinks
            self._polled[card.uuid] = checks.check(card, earlier, most_nvlinks, self.config)
            if card.telemetry:
                readings.append((now, card.telemetry))

    def is_fresh(self, known: KnownCard) -> bool:
        """Whether the latest report holds this card's readings."""
        return known.card.uuid in self._polled

    def assess(self, known: KnownCard) -> Health:
        """Also writes the reasons that came and went into the history."""
        findings = [
            found for found in self._findings(known) if found.code not in self.config.ignore
        ]
        health = verdict.judge(findings, known.reasons_since, self._reported_at)
        if self.report.absence != STARTING:
            self._note_changes(known, health)
        return health

    def _findings(self, known: KnownCard) -> list[Finding]:
        findings = [*verdict.standing_events(self._journal, known, self.config.xids)]
        absence, mismatch = self.report.absence, self.report.mismatch
        if known.lost:
            findings.append(Finding("lost", "failed", "reboot", known.lost))
        elif self.is_fresh(known):
            findings += self._polled[known.card.uuid]
        elif absence:
            advice = "wait" if absence.code in (STARTING.code, RELEASED) else "inspect"
            findings.append(Finding(absence.code, "unknown", advice, absence.detail))
        if mismatch:
            findings.append(Finding(mismatch.code, "degraded", "reboot", mismatch.detail))
        return findings

    def _note_changes(self, known: KnownCard, health: Health) -> None:
        uuid, now = known.card.uuid, datetime.now(UTC)
        # While the card cannot be asked, nothing is known to have cleared.
        if self.is_fresh(known):
            for code in known.reasons_since.keys() - {reason.code for reason in health.reasons}:
                del known.reasons_since[code]
                self._journal.note(HealthEvent(time=now, uuid=uuid, kind="cleared", code=code))
        for reason in health.reasons:
            if reason.code not in known.reasons_since:
                known.reasons_since[reason.code] = reason.first_seen
                self._journal.note(
                    HealthEvent(
                        time=now,
                        uuid=uuid,
                        kind="raised",
                        code=reason.code,
                        advice=reason.advice,
                        detail=reason.evidence,
                    )
                )
