"""What a user with no privileges gets from an agent that runs as root."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.agent import Agents

NOBODY = 65534


@pytest.fixture(scope="module")
def node():
    # Not under pytest's own folder, which no other user can enter.
    with tempfile.TemporaryDirectory() as name, Agents(Path(name)) as agents:
        node = agents.start()
        for folder in [Path(name), node.root]:
            folder.chmod(0o755)
        assert node.socket.put("/v1/volumes/kept", {"size": "1GiB"}).status == 201
        yield node


@contextmanager
def as_nobody():
    """The effective ids are what the kernel checks files by, and tells a socket's peer."""
    os.setegid(NOBODY)
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


@pytest.mark.parametrize("path", ["/v1/node", "/v1/gpus", "/v1/driver"])
def test_the_inventory_is_readable_on_the_socket(node, path):
    with as_nobody():
        assert node.socket.get(path).status == 200


@pytest.mark.parametrize(
    "path", ["/v1/state", "/v1/pools", "/v1/volumes", "/v1/volumes/kept", "/v1/epochs"]
)
def test_nothing_else_is(node, path):
    with as_nobody():
        assert node.socket.get(path).problem == (401, "unauthenticated")


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("PUT", "/v1/volumes/new", {"size": "1GiB"}),
        ("POST", "/v1/volumes/kept/grow", {"to": "2GiB"}),
        ("POST", "/v1/volumes/kept/shrink", {"to": "512MiB"}),
        ("DELETE", "/v1/volumes/kept", None),
        ("DELETE", "/v1/epochs/admin", None),
    ],
)
def test_a_write_changes_nothing(node, method, path, body):
    with as_nobody():
        assert node.socket.request(method, path, body).problem == (401, "unauthenticated")
    volumes = node.read("/v1/volumes")["items"]
    assert [(volume["id"], volume["generation"]) for volume in volumes] == [("kept", 1)]


@pytest.mark.parametrize("role", ["admin", "reader"])
def test_the_tokens_are_unreadable(node, role):
    with as_nobody(), pytest.raises(PermissionError):
        node.token(role)
