"""`gpunode driver`."""

from gpunode.cli import output
from gpunode.cli.connection import with_client
from gpunode.client import Client


@with_client
async def driver(client: Client, as_json: output.AsJson = False) -> None:
    """Show the driver's version, its volume for containers and the info file."""
    found = await client.driver()
    if as_json:
        output.print_json(found)
        return
    simulated = " (simulated)" if (await client.node()).simulated else ""
    output.print_facts(
        {
            "Driver": found.version and found.version + simulated,
            "CUDA": found.cuda_version,
            "Volume": found.host_path,
            "In containers": found.container_path,
            "Info file": found.info_file,
        }
    )
    output.console.print()
    output.print_table(["file"], ([name] for name in found.files), "No files.")
    if found.skipped:
        output.console.print()
        output.print_table(["skipped", "reason"], ([s.path, s.reason] for s in found.skipped))
