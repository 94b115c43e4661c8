import ssl

import pytest
import trustme

from tests.support.agent import gpunode
from tests.support.http import Http


class Authority:
    def __init__(self, folder):
        self.ca, self.folder = trustme.CA(), folder
        folder.mkdir()
        self.ca.cert_pem.write_to_path(folder / "ca.pem")

    def issue(self, name):
        path = self.folder / f"{name}.pem"
        self.ca.issue_cert(name, common_name=name).private_key_and_cert_chain_pem.write_to_path(
            path
        )
        return path

    def api_config(self):
        pem = self.issue("127.0.0.1")
        return {"tls_cert": pem, "tls_key": pem, "tls_client_ca": self.folder / "ca.pem"}

    def context(self, certificate=None):
        context = ssl.create_default_context(cafile=self.folder / "ca.pem")
        if certificate:
            context.load_cert_chain(certificate)
        return context


def test_client_certificates_admit_callers_and_may_carry_a_role(agents, tmp_path):
    ours, theirs = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs")
    agent = agents.start("none", api=ours.api_config() | {"client_roles": {"master": "admin"}})

    def connect(certificate, token=None):
        return Http(agent.url, token, ours.context(certificate))

    for certificate in (None, theirs.issue("master")):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            connect(certificate, agent.token("admin")).get("/v1/volumes")
    assert connect(ours.issue("other")).get("/v1/volumes").status == 401
    assert connect(ours.issue("other"), agent.token("reader")).get("/v1/volumes").status == 200
    assert connect(ours.issue("master")).put("/v1/volumes/v", {"size": 1}).status == 201
    assert agent.events("write")[-1]["caller"] == "cert:master"

    files = ["--ca-file", ours.folder / "ca.pem", "--cert-file", ours.issue("master")]
    assert "ready" in gpunode("volume", "list", "--url", agent.url, *files).stdout
    assert "certificate verify failed" in gpunode("gpus", "--url", agent.url).stderr


def test_a_reload_takes_new_certificates(agents, tmp_path):
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    agent = agents.start("none", api=old.api_config())
    agent.reload(api=new.api_config())
    assert Http(agent.url, tls=new.context(new.issue("a"))).get("/healthz").status == 200
    with pytest.raises((ssl.SSLError, ConnectionError)):
        Http(agent.url, tls=new.context(old.issue("a"))).get("/healthz")
