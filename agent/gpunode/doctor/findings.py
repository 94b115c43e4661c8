"""What the doctor says, and how conditions and GPU health become that. Pure functions."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpunode.conditions import Condition
from gpunode.doctor.fixes import FIXES, GPU_FIXES, Level
from gpunode.errors import printable
from gpunode.gpus.models import Gpu

AS_ROOT = "run the doctor as root"

_CHECK_OF = {code: check for check, fixes in FIXES.items() for code in fixes}
_FROM_A_NEWER_AGENT = "run the doctor of the agent's own release"


class Finding(Struct, frozen=True):
    check: str
    level: Level
    code: str
    cause: str
    fix: str | None = None


def ok(check: str, what: str) -> Finding:
    return Finding(check, "ok", "ok", printable(what))


def not_checked(check: str, why: str, fix: str) -> Finding:
    return Finding(check, "warning", "not_checked", printable(f"not checked: {why}"), fix)


def problem(code: str, cause: str) -> Finding:
    if code not in _CHECK_OF:
        return Finding("agent", "warning", code, printable(cause), _FROM_A_NEWER_AGENT)
    level, fix = FIXES[_CHECK_OF[code]][code]
    return Finding(_CHECK_OF[code], level, code, printable(cause), fix)


def of_conditions(conditions: Iterable[Condition]) -> list[Finding]:
    return [problem(condition.code, condition.detail) for condition in conditions]


def of_gpus(gpus: Sequence[Gpu], driver_version: str | None) -> list[Finding]:
    found = [ok("driver", f"version {driver_version} answers")] if driver_version else []
    if gpus and all(gpu.health.state == "healthy" for gpu in gpus):
        return [*found, ok("gpus", f"{len(gpus)} healthy")]
    for gpu in gpus:
        for reason in gpu.health.reasons:
            if reason.code not in _CHECK_OF:  # or one condition would be told once for each GPU
                level: Level = "fault" if reason.state == "failed" else "warning"
                cause = f"GPU {gpu.index} ({gpu.uuid}) is {reason.state}: {reason.evidence}"
                fix = GPU_FIXES.get(reason.advice, _FROM_A_NEWER_AGENT)
                found.append(Finding("gpus", level, reason.code, cause, fix))
    if unknown := sum(gpu.health.state == "unknown" for gpu in gpus):
        found.append(not_checked("gpus", f"{unknown} cannot be asked", "see the driver's finding"))
    return found


def arrange(findings: Iterable[Finding]) -> list[Finding]:
    """In the order of the checks, each once. A check with anything else to say is not also ok."""
    distinct = list(dict.fromkeys(findings))
    troubled = {finding.check for finding in distinct if finding.code != "ok"}
    kept = [f for f in distinct if f.code != "ok" or f.check not in troubled]
    return sorted(kept, key=lambda finding: list(FIXES).index(finding.check))
