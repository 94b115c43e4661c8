"""The entry point of the `gpunode` command. The daemon, hooks and other commands load apart."""

import gc
import signal
import sys

from gpunode.errors import Error, Invalid, explain


def main() -> None:
    try:
        if sys.argv[1:2] == ["run"]:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the daemon can reload
            _keep_out_rich()
            gc.disable()  # what imports make stays for ever, so no collection need look at it
            from gpunode.cli.run import run

            gc.freeze()
            gc.enable()
            run(sys.argv[2:])
        elif sys.argv[1:3] == ["slurm", "hook"]:
            from gpunode.slurm import hooks  # slurmctld waits for some of them with its locks held

            hooks.main(sys.argv[3:])
        elif sys.argv[1:2] == ["kubernetes"]:
            _keep_out_rich()
            from gpunode.cli import kubernetes

            kubernetes.main(sys.argv[2:])
        else:
            from gpunode.cli.app import app

            app(prog_name="gpunode")
    except KeyboardInterrupt:
        sys.exit(130)
    except (Error, OSError) as error:
        print(f"gpunode: {explain(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Invalid) else 1)


def _keep_out_rich() -> None:
    """For the programs that run for ever: structlog would import it, at a cost of 7 MiB."""
    sys.modules["rich"] = None  # type: ignore[assignment]


if __name__ == "__main__":
    main()
