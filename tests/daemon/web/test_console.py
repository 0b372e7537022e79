"""Authentication, forms and the case list of the console application, without a running node."""

import re
import ssl
import time
from contextlib import contextmanager
from html import unescape

import httpx
import pytest

from daemon.services.context import NodeContext
from daemon.tools.mock_peers import LOOPBACK_HOST, find_free_port
from daemon.web.console import create_console_app
from daemon.web.server import WebService
from daemon.web.sessions import MAX_FAILURES_PER_USER
from tests.support.certificates import create_self_signed_certificate
from tests.support.series_factory import SeriesFactory

PASSWORD = "correct horse battery"
CREDENTIALS = {"name": "physicist", "password": PASSWORD}


@contextmanager
def serve_app(app, certificate=None, key=None):
    """Yield the loopback port on which `app` is served."""
    port = find_free_port()
    service = WebService("console", app, LOOPBACK_HOST, port, certificate, key)
    with service.listener:
        service.start_thread()
        try:
            yield port
        finally:
            service.request_stop()
            service.join_thread(time.monotonic() + 10)


@pytest.fixture
def app(harness, monkeypatch):
    # The loader's thread would outlive the test, and run numba concurrently with other tests.
    monkeypatch.setattr("daemon.web.login.start_loading_kernels", lambda: None)
    harness.database.users.set_password("physicist", PASSWORD, "test")
    return create_console_app(NodeContext(harness.config, harness.database), get_problems=list)


@pytest.fixture
def client(app):
    with (
        serve_app(app) as port,
        httpx.Client(base_url=f"http://{LOOPBACK_HOST}:{port}", trust_env=False, timeout=60) as client,
    ):
        yield client


@pytest.fixture
def logged_in_client(client):
    assert client.post("/login", data=CREDENTIALS).status_code == 303
    return client


def test_only_the_login_page_responds_without_authentication(app, client):
    responses = {}
    for path, methods in app.openapi()["paths"].items():
        for method in methods:
            url = re.sub(r"\{\w+\}", "1", path)
            responses[method, path] = client.request(method, url, headers={"Authorization": "Bearer x"})
    assert responses.pop(("get", "/login")).status_code == 200
    assert responses.pop(("post", "/login")).status_code == 401
    assert len(responses) > 12
    for (_, path), response in responses.items():
        is_api = path.startswith("/api/")
        assert response.status_code == (401 if is_api else 303), path
        assert response.headers.get("location") == (None if is_api else "/login"), path


@pytest.mark.integration
def test_with_a_certificate_only_tls_is_served_and_the_cookie_is_secure(app, tmp_path):
    key, certificate = create_self_signed_certificate(tmp_path, "console")
    ssl_context = ssl.create_default_context(cafile=certificate)
    with (
        serve_app(app, certificate, key) as port,
        httpx.Client(verify=ssl_context, trust_env=False, timeout=60) as client,
    ):
        response = client.post(f"https://{LOOPBACK_HOST}:{port}/login", data=CREDENTIALS)
        assert "secure" in response.headers["set-cookie"].lower()
        with pytest.raises(httpx.TransportError):
            client.get(f"http://{LOOPBACK_HOST}:{port}/login")


def test_a_cross_site_login_is_refused(client):
    assert client.post("/login", data=CREDENTIALS, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403


def test_the_session_cookie_is_http_only_and_same_site(client):
    cookie = client.post("/login", data=CREDENTIALS).headers["set-cookie"]
    assert re.search("httponly.*samesite=strict", cookie.lower())


def test_a_form_requires_the_csrf_token_of_the_session(logged_in_client):
    form = {"action": "discard", "comment": "x", "token": "wrong"}
    assert logged_in_client.post("/cases/1", data=form).status_code == 403


def test_an_oversized_body_and_an_invalid_query_are_refused(logged_in_client):
    assert logged_in_client.post("/cases/1", content=bytes(20_000)).status_code == 413
    assert logged_in_client.get("/?before=x").status_code == 422


def test_the_api_does_not_accept_the_session_cookie(logged_in_client):
    assert logged_in_client.get("/api/cases").status_code == 401


def test_pages_are_not_cached(logged_in_client):
    assert logged_in_client.get("/").headers["cache-control"] == "no-store"


def test_setting_a_password_ends_the_session(harness, logged_in_client):
    assert logged_in_client.get("/").status_code == 200
    harness.database.users.set_password("physicist", PASSWORD, "test")
    assert logged_in_client.get("/").status_code == 303


def test_repeated_failures_block_the_login_and_no_password_is_stored(harness, client):
    for _ in range(MAX_FAILURES_PER_USER):
        assert client.post("/login", data=CREDENTIALS | {"password": "wrong"}).status_code == 401
    assert client.post("/login", data=CREDENTIALS).status_code == 429
    assert client.post("/login", data={"name": PASSWORD, "password": ""}).status_code == 401
    database_path = harness.database.path
    stored_bytes = b"".join(path.read_bytes() for path in database_path.parent.glob(f"{database_path.name}*"))
    assert PASSWORD.encode() not in stored_bytes


def test_the_link_to_older_cases_keeps_the_filter(harness, logged_in_client, tmp_path, monkeypatch):
    monkeypatch.setattr("daemon.web.console_service.PAGE_SIZE", 1)
    monkeypatch.setattr("daemon.web.pages.PAGE_SIZE", 1)
    for patient_id in ("MATCH1", "OTHER2", "MATCH3"):
        factory = SeriesFactory(tmp_path / patient_id, patient_id)
        harness.store_files(factory.write_series("CT"), factory.write_series("T2"))
        harness.run_until_idle()
    first_page = logged_in_client.get("/?q=match&state=sending&route=head").text
    assert "MATCH3" in first_page
    next_url = unescape(re.search(r'href="([^"]*)">Older cases', first_page)[1])
    assert next_url == "/?q=match&state=sending&route=head&before=3"
    assert "MATCH1" in logged_in_client.get(next_url).text
    assert "No cases" in logged_in_client.get("/?route=liver").text
