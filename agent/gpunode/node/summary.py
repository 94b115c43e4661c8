"""The node in one line, for `systemctl status` and the log."""

from collections import Counter

from gpunode.node.node import LocalNode


def summarise(node: LocalNode) -> str:
    gpus = node.inventory.gpus
    states = Counter(gpu.health.state for gpu in gpus)
    parts = [_count(len(gpus), "simulated GPU" if node.simulated else "GPU")]
    parts += [f"{count} {state}" for state, count in sorted(states.items()) if state != "healthy"]
    if node.inventory.driver_version:
        parts.append(f"driver {node.inventory.driver_version}")
    codes = dict.fromkeys(condition.code for condition in node.conditions())
    return ", ".join(parts) + (f"; {', '.join(codes)}" if codes else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
