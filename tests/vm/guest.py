"""A qemu guest, with no network but a `tap` device. Its commands travel over a serial port."""

import json
import socket
import subprocess

_QEMU = "qemu-system-x86_64 -accel tcg -cpu max -smp 1 -m 1536 -nodefaults -display none -no-reboot"
_KERNEL_OPTIONS = "root=/dev/vda rw console=ttyS0 mitigations=off systemd.getty_auto=no"
# Slow, so that on any machine a resize lasts long enough to be cut short.
_DISK_OPTIONS = "format=raw,if=virtio,throttling.bps-write=32000000"
_PATIENCE = 300  # seconds for a command, and for the boot before it


class Guest:
    def __init__(self, kernel, initrd, disks, console, tap=None):
        self.console = console
        self._command = [*_QEMU.split(), "-kernel", kernel, "-initrd", initrd]
        self._command += ["-append", _KERNEL_OPTIONS, "-serial", f"file:{console}"]
        self._command += ["-device", "virtio-serial"]
        self._command += ["-device", "virtserialport,chardev=port,name=commands"]
        for disk in disks:
            self._command += ["-drive", f"file={disk},{_DISK_OPTIONS}"]
        if tap:
            self._command += ["-netdev", f"tap,id=net,ifname={tap},script=no,downscript=no"]
            self._command += ["-device", "virtio-net-pci,netdev=net,romfile="]

    def __enter__(self):
        self.boot()
        return self

    def __exit__(self, *_):
        self.cut_power()

    def boot(self):
        """The next command waits until the agent's unit has started or failed."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [*self._command, "-chardev", f"socket,id=port,fd={theirs.fileno()}"]
            self._qemu = subprocess.Popen(command, pass_fds=[theirs.fileno()])
            ours.settimeout(_PATIENCE)
            self._port = ours.makefile("rw")

    def cut_power(self):
        """Loses what the guest has cached. Writes that reached a disk are not torn or reordered."""
        self._qemu.kill()
        self._qemu.wait()
        self._port.close()

    def reboot(self):
        self._send("systemctl reboot")
        assert self._qemu.wait(_PATIENCE) == 0
        self._port.close()
        self.boot()

    def attempt(self, script):
        """Runs a shell script as root, up to its first failure."""
        self._send(script)
        try:
            answer = self._port.readline()
        except OSError:
            answer = ""
        assert answer, f"no answer to {script!r}; console:\n{self.console.read_text()[-3000:]}"
        return subprocess.CompletedProcess(script, *json.loads(answer))

    def run(self, script):
        result = self.attempt(script)
        assert result.returncode == 0, f"{script}:\n{result.stdout}{result.stderr}"
        return result.stdout.strip()

    def _send(self, script):
        print(json.dumps(script), file=self._port, flush=True)
