"""Runs the commands that a test's set-up depends on."""

import subprocess


def run(*command, **options):
    """Returns the output. A failure shows the command's own words."""
    result = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert result.returncode == 0, f"{result.args}:\n{result.stdout[-2000:]}{result.stderr[-2000:]}"
    return result.stdout.strip()
