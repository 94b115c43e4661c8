import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from gpunode.credentials import client_tls
from gpunode.errors import Invalid
from tests.support.agent import gpunode
from tests.support.authority import Authority
from tests.support.http import Http
from tests.support.waiting import until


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


def test_a_clients_unusable_file_is_named_alone(tmp_path):
    authority = Authority(tmp_path / "ca")
    ca, both = authority.folder / "ca.pem", authority.issue("master")
    for files, complaint in [
        ((tmp_path / "gone", both, None), r"the CA \S+gone: No such file"),
        ((ca, ca, None), r"the certificate \S+ with a key from the same file: not readable"),
        ((ca, ca, both), "key values mismatch"),
        ((ca, None, both), "name its certificate too"),
    ]:
        with pytest.raises(Invalid, match=complaint):
            client_tls(*files)


def test_a_reload_takes_new_certificates(agents, tmp_path):
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    agent = agents.start("none", api=old.api_config())
    agent.reload(api=new.api_config())
    assert Http(agent.url, tls=new.context(new.issue("a"))).get("/healthz").status == 200
    with pytest.raises((ssl.SSLError, ConnectionError)):
        Http(agent.url, tls=new.context(old.issue("a"))).get("/healthz")


def test_certificates_and_tokens_rotate_under_load_with_no_request_dropped(agents, tmp_path):
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    (both := tmp_path / "both.pem").write_bytes(old.ca.cert_pem.bytes() + new.ca.cert_pem.bytes())
    (tokens := tmp_path / "tokens").write_text(old_token := "o" * 16)
    agent = agents.start("none", api=old.api_config() | {"admin_token_file": tokens})
    context = old.context(old.issue("master"))
    context.load_verify_locations(both)
    master, done = Http(agent.url, old_token, context), threading.Event()

    def keep_asking():
        """Over one connection, which reconnects by itself where the agent asks for that."""
        statuses, credentials = [], {"Authorization": f"Bearer {old_token}"}
        with closing(master.connect()) as connection:
            while not done.is_set():
                connection.request("GET", "/v1/volumes", headers=credentials)
                with connection.getresponse() as response:
                    statuses.append((response.status, response.will_close))
                    response.read()
        return statuses

    with ThreadPoolExecutor() as threads:
        asking = threads.submit(keep_asking)
        try:
            tokens.write_text(f"{'n' * 16}\r\n{old_token}\r\n")
            for _ in range(5):
                agent.reload(api=new.api_config() | {"tls_client_ca": both})
            renewed = Http(agent.url, "n" * 16, new.context(new.issue("master")))
            assert renewed.get("/v1/volumes").status == 200
        finally:
            done.set()
        assert set(asking.result()) == {(200, False), (200, True)}

    tokens.write_text("n" * 16)
    agent.reload()
    assert (master.get("/v1/volumes").status, renewed.get("/v1/volumes").status) == (401, 200)


def test_expiry_is_measured_and_a_bad_reload_keeps_the_old_credentials(agents, tmp_path):
    authority, now = Authority(tmp_path / "ca"), datetime.now(UTC).replace(microsecond=0)
    pem = authority.issue("127.0.0.1", not_after=now + timedelta(days=3))
    (tokens := tmp_path / "tokens").write_text("o" * 16)
    agent = agents.start("none", api={"tls_cert": pem, "tls_key": pem, "admin_token_file": tokens})
    expiry = agent.metric("gpunode_certificate_expiry_timestamp_seconds", key="tls_cert")
    assert expiry == [(now + timedelta(days=3)).timestamp()]
    assert "certificate_expiring" in agent.conditions()

    tokens.write_text("n" * 16)
    for spoil, complaint in [
        (lambda: authority.issue("127.0.0.1", not_after=now - timedelta(days=1)), "expired on"),
        (lambda: authority.issue("127.0.0.1", not_before=now + timedelta(days=1)), "not valid"),
        (lambda: pem.write_text("half a file"), "cannot load api.tls_cert"),
    ]:
        spoil()
        agent.process.send_signal(signal.SIGHUP)
        until(lambda: complaint in agent.conditions().get("reload_failed", ""))
        assert Http(agent.url, "o" * 16, authority.context()).get("/v1/volumes").status == 200
    authority.issue("127.0.0.1", not_after=datetime(2060, 1, 1, tzinfo=UTC))
    agent.reload()
    assert agent.conditions().keys() == {"no_gpu"}


def test_an_expired_ca_does_not_hold_up_the_nodes_renewal(agents, tmp_path):
    authority, now = Authority(tmp_path / "ca"), datetime.now(UTC)
    old = authority.issue("old-ca", not_after=now - timedelta(days=1))
    agent = agents.start("none", api=authority.api_config() | {"tls_client_ca": old})
    authority.issue("127.0.0.1", not_after=now + timedelta(days=3))
    agent.reload()
    assert agent.conditions().keys() == {"no_gpu", "certificate_expired", "certificate_expiring"}


def test_a_start_with_a_certificate_from_the_future_says_so(agents, tmp_path):
    authority, now = Authority(tmp_path / "ca"), datetime.now(UTC)
    early = authority.issue("early-ca", not_before=now + timedelta(days=1))
    agent = agents.start("none", api=authority.api_config() | {"tls_client_ca": early})
    detail = agent.conditions()["certificate_not_yet_valid"]
    assert detail.startswith(f"api.tls_client_ca is not valid until {now + timedelta(days=1):%F}")
