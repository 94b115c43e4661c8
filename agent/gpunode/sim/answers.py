"""Renders a machine as the table that the simulated NVML answers from (native/sim/answers.h)."""

import uuid
from collections.abc import Mapping

from gpunode.sim.machine import Card, Fault, Machine

Answers = dict[str, object]

_BRANDS = {"tesla": 2, "geforce": 5, "nvidia": 14}
_FAULTS: dict[Fault, str] = {
    "not_supported": "!3",
    "no_permission": "!4",
    "driver_not_loaded": "!9",
    "timeout": "!10",
    "function_not_found": "!13",
    "gpu_is_lost": "!15",
    "unknown": "!999",
    "garbage": "\udcf8\udc95",  # bytes that are not UTF-8
    "hang": "!hang",
    "crash": "!crash",
}
# The driver branch that first had each query.
_SINCE = {"MemoryInfo_v2": 510, "TemperatureV": 565}


def device_uuid(prefix: str, seed: str, place: str) -> str:
    """The same for one seed and place on the bus, and different for any other."""
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_URL, f'{seed}#{place}')}"


def render(machine: Machine, seed: str) -> bytes:
    answers = _machine_answers(machine, seed)
    lines = [
        f"{key}={_text(answers[key])}\n" for key in sorted(answers) if answers[key] is not None
    ]
    return "".join(lines).encode(errors="surrogateescape")


def _machine_answers(machine: Machine, seed: str) -> Answers:
    if machine.loaded_module is None:
        return {"*.*": _FAULTS["driver_not_loaded"]}
    major, minor = map(int, machine.cuda.split("."))
    system: Answers = {
        "DriverVersion": machine.loaded_module,
        "CudaDriverVersion": major * 1000 + minor * 10,
        "Count": len(machine.gpus),
    }
    answers = _under("system", _with_faults(system, machine.faults))
    answers["*.*"] = answers.pop("system.*", None)
    branch = int(machine.loaded_module.split(".")[0])
    too_new: dict[str, Fault] = {
        query: "function_not_found" for query, since in _SINCE.items() if branch < since
    }
    for index, card in enumerate(machine.gpus):
        readings = _card_answers(card, seed)
        answers |= _under(f"gpu{index}", _with_faults(readings, too_new | card.faults))
    return answers


def _card_answers(card: Card, seed: str) -> Answers:
    is_busy_known = card.utilization is not None and not card.mig_enabled
    return {
        "Handle": "",
        "UUID": device_uuid("GPU", seed, card.pci_bus_id),
        "Name": card.name,
        "Serial": card.serial,
        "Brand": _BRANDS[card.brand],
        "MinorNumber": card.minor,
        "PciInfo": _pci_numbers(card.pci_bus_id),
        "CudaComputeCapability": card.compute_capability and card.compute_capability.split("."),
        "UtilizationRates": [card.utilization, (card.utilization or 0) // 2]
        if is_busy_known
        else None,
        "Temperature.0": card.temperature,
        "TemperatureV.0": card.temperature,
        "PowerUsage": _milli(card.power),
        "EnforcedPowerLimit": _milli(card.power_limit),
        "FanSpeed": card.fan_speed,
        "MigMode": None if card.mig_enabled is None else [int(card.mig_enabled)] * 2,
        **_memory_answers(card.memory, card.memory_reserved or 0, card.memory_used or 0),
    }


def _memory_answers(total: int | None, reserved: int, used: int) -> Answers:
    if total is None:
        return {}
    free = max(total - reserved - used, 0)
    # As in the real driver, only v2 tells the reserve apart from what programs use.
    return {
        "MemoryInfo": [total, free, used + reserved],
        "MemoryInfo_v2": [total, reserved, free, used],
    }


def _with_faults(answers: Answers, faults: Mapping[str, Fault]) -> Answers:
    """A fault on `Query` also covers each `Query.ARGUMENT`."""
    covered = {key: faults[query] for key in answers if (query := key.split(".")[0]) in faults}
    return answers | {key: _FAULTS[fault] for key, fault in (covered | dict(faults)).items()}


def _under(subject: str, answers: Answers) -> Answers:
    return {f"{subject}.{query}": answer for query, answer in answers.items()}


def _pci_numbers(address: str) -> list[int]:
    return [int(part, 16) for part in address.partition(".")[0].split(":")]


def _milli(value: int | None) -> int | None:
    return None if value is None else value * 1000


def _text(answer: object) -> str:
    return " ".join(map(str, answer)) if isinstance(answer, list) else str(answer)
