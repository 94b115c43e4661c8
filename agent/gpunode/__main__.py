"""The entry point of the `gpunode` command."""

import sys

from gpunode.errors import Error, Invalid, explain


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        # The daemon loads none of the other commands, nor rich, which structlog imports if it can.
        sys.modules["rich"] = None  # type: ignore[assignment]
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
