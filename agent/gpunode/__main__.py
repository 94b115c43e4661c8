"""The entry point of the `gpunode` command."""

import sys

from gpunode.errors import Error, Invalid, explain


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        # The daemon loads none of the other commands. Nor does it want these two, 15 MiB between
        # them, which structlog and typer import whenever they are installed.
        sys.modules.update(rich=None, pydantic=None)  # type: ignore[call-overload]
        from gpunode.cli.run import app
    else:
        from gpunode.cli.app import app
    try:
        app(prog_name="gpunode")
    except (Error, OSError) as error:
        print(f"gpunode: {explain(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Invalid) else 1)


if __name__ == "__main__":
    main()
