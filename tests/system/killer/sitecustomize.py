"""With this folder on PYTHONPATH, a program kills itself just before its Nth change to the host.

It counts while the file that KILL_FUSE names holds N, and leaves that change's name there.
"""

import itertools
import os
import signal
import sqlite3
import sys
from pathlib import Path

FUSE = Path(os.environ["KILL_FUSE"])
CHANGES = {"subprocess.Popen", "fcntl.ioctl", "os.posix_fallocate", "sqlite3.commit"} | {
    f"os.{name}" for name in ("chmod", "chown", "mkdir", "remove", "rename", "rmdir", "truncate")
}
changes = itertools.count(1)


def count(event, arguments):
    if event not in CHANGES or not FUSE.exists():
        return
    subject = str(arguments[0])
    if "/run/cdi" in subject:  # written meanwhile, so it would shift the count
        return
    if (event == "os.remove" and subject.endswith(".tmp")) or (
        event == "os.chmod" and subject.isdecimal()
    ):
        return  # a temporary file counts once, when it is renamed
    if str(next(changes)) == FUSE.read_text():
        FUSE.write_text(Path(subject).name if event == "subprocess.Popen" else event)
        os.kill(os.getpid(), signal.SIGKILL)


# Python raises no audit event for these two.


def connect(*arguments, real=sqlite3.connect, **options):
    connection = real(*arguments, **options)
    connection.set_trace_callback(lambda sql: sql == "COMMIT" and count("sqlite3.commit", [sql]))
    return connection


def posix_fallocate(*arguments, real=os.posix_fallocate):
    count("os.posix_fallocate", arguments)
    real(*arguments)


sqlite3.connect, os.posix_fallocate = connect, posix_fallocate
sys.addaudithook(count)
