"""SeaweedFS as an S3 server, on the loopback of a network namespace that the caller made."""

import json
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support import conda
from tests.support.waiting import until

KEY, SECRET = "test-key", "test-secret-that-no-job-may-read"


# Otherwise each bucket takes seven volumes.
_ONE_VOLUME = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}


class Seaweed:
    """Its buckets are `data`, which needs the key, and `public`, which anyone may read."""

    def __init__(self, network, folder):
        self._weed = conda.programs(network, "seaweedfs") / "weed"
        self._folder = folder
        self._ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        self.port = self._ports["s3.port"]
        self.url = f"http://127.0.0.1:{self.port}"
        self.credentials_file = folder / "credentials"
        self.process = None

    def __enter__(self):
        (self._folder / "store").mkdir(parents=True)
        self.credentials_file.touch(0o600)
        self.credentials_file.write_text(
            f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
        )
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        identities = [
            {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]},
            {"name": "anonymous", "actions": ["Read:public", "List:public"]},
        ]
        (self._folder / "s3.json").write_text(json.dumps({"identities": identities}))
        command = [self._weed, "server", "-dir=store", "-s3", "-s3.config=s3.json"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-master.volumeSizeLimitMB=1024", "-volume.max=30", "-volume.minFreeSpace=0"]
        command += ["-master.peers=none", "-s3.port.iceberg=0"]  # no election, no fixed port
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        with (self._folder / "weed.log").open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=self._folder, env=_ONE_VOLUME, stderr=log, stdout=log
            )
        try:
            until(self._takes_objects, timeout=60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for name, port in self._ports.items():  # no flag moves these
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(
                missing_ok=True
            )

    def bucket(self, name="data"):
        return S3Store(
            name,
            endpoint=self.url,
            access_key_id=KEY,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def rclone_env(self):
        """Gives rclone this server as the remote `lab:`."""
        remote = {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ENDPOINT": self.url}
        remote |= {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
        return {"RCLONE_CONFIG": ""} | {f"RCLONE_CONFIG_LAB_{k}": v for k, v in remote.items()}

    def _takes_objects(self):
        assert self.process.poll() is None, (self._folder / "weed.log").read_text()[-2000:]
        with suppress(BaseError, OSError):
            socket.create_connection(("127.0.0.1", self.port)).close()
            for name in ("data", "public"):
                # An admin's first write makes the bucket, after a warm-up of 15 s.
                self.bucket(name).put("ready", b"yes")
            return True
        return False


_PORTS = [
    f"{server}.port{protocol}"
    for server in ("master", "volume", "filer", "s3")
    for protocol in ("", ".grpc")
]


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports
