import asyncio
import re

import httpx
import pytest

import tenserve
from tests.support.calls import predict
from tests.support.server import serving
from tests.support.small_models import write_models

ROW = {"x": [[1, 2, 3]]}
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
KEYS = {"none": None, "wrong": "guess", "api": "api-secret", "admin": "admin-secret"}
STATUSES = {
    "open": {"none": 200, "wrong": 200, "api": 200, "admin": 200},
    "api": {"none": 401, "wrong": 401, "api": 200, "admin": 200},
    "admin": {"none": 401, "wrong": 401, "api": 403, "admin": 200},
}
MODEL_ROUTES = [
    ("GET", "/ready", None, "open"),
    *[("GET", route, None, "api") for route in ("", "/config", "/stats", "/example")],
    *[("GET", route, None, "api") for route in ("/nodes", "/nodes/0")],
    ("POST", "/predict", {"inputs": ROW, "parameters": {"profile": True}}, "api"),
    ("POST", "/predict", {"inputs": ROW, "outputs": ["y", "inner"]}, "admin"),
    ("POST", "/infer", {"inputs": [TENSOR]}, "api"),
    ("POST", "/infer", {"inputs": [], "outputs": [{"name": "w"}]}, "admin"),
]
ROUTES = [
    *[("GET", path, None, "open") for path in ("/v2/health/live", "/v2/health/ready")],
    *[("GET", path, None, "open") for path in ("/", "/console/main.js", "/docs", "/openapi.json")],
    *[("GET", path, None, "api") for path in ("/v2", "/v2/models", "/v2/models/stats", "/metrics")],
    ("POST", "/v2/repository/index", None, "api"),
    ("POST", "/v2/repository/models/root/unload", None, "admin"),
    ("POST", "/v2/repository/models/root/load", None, "admin"),
    *[
        (method, model + route, body, level)
        for model in ("/v2/models/double", "/v2/models/double/versions/1")
        for method, route, body, level in MODEL_ROUTES
    ],
]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = write_models(tmp_path_factory.mktemp("models"), "double", "root")
    flags = ["--admin-key", KEYS["admin"], "--cors-origins", "https://app.example", "--access-log"]
    env = {"TENSERVE_API_KEY": KEYS["api"] + "\n", "TENSERVE_LOG_LEVEL": "debug"}
    with serving(folder, *flags, env=env) as running:
        yield running
        assert "secret" not in running.log


@pytest.mark.parametrize(("method", "path", "body", "level"), ROUTES)
@pytest.mark.parametrize("header", ["authorization: Bearer ", "x-api-key: "])
def test_every_route_with_every_key(guarded, header, method, path, body, level):
    name, prefix = header.split(": ")
    statuses = {}
    for label, key in KEYS.items():
        headers = {name: prefix + key} if key else {}
        statuses[label] = guarded.http.request(method, path, json=body, headers=headers).status_code
    assert statuses == STATUSES[level]


def test_the_table_has_every_route(guarded):
    for template in guarded.http.get("/openapi.json").json()["paths"]:
        pattern = re.sub(r"{\w+}", "[^/]+", template)
        assert any(re.fullmatch(pattern, path) for _, path, _, _ in ROUTES), template


def test_the_open_document_names_no_guarded_model(guarded):
    assert "double" not in guarded.http.get("/openapi.json").text


def test_a_listed_origin_may_call(guarded):
    headers = {"origin": "https://app.example", "access-control-request-method": "POST"}
    assert guarded.http.options("/v2/models/double/predict", headers=headers).status_code == 200
    for key, status in [(KEYS["api"], 200), ("guess", 401)]:
        response = predict(guarded, "double", ROW, headers | {"x-api-key": key})
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == "https://app.example"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://localhost:8000", "host": "localhost:8000"}, 200),
        ({"origin": "http://localhost:3000", "host": "localhost:8000"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://rebound.example", "host": "rebound.example"}, 403),
        ({"host": "proxied.example"}, 200),
    ],
)
def test_other_origins_cannot_drive_the_server(server, headers, status):
    assert predict(server, "double", ROW, headers).status_code == status


@pytest.mark.parametrize("headers", [{"host": "proxied.example"}, {"x-forwarded-for": "192.0.2.1"}])
def test_a_proxy_on_this_machine_does_not_open_admin_functions(server, headers):
    assert server.http.post("/v2/repository/models/spare/load", headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("settings", "peer", "words"),
    [
        ({"host": "0.0.0.0"}, "127.0.0.1", "closed off loopback"),
        ({}, "192.0.2.1", "closed off loopback"),
        ({"frozen_reason": "the cluster sets them"}, "127.0.0.1", "the cluster sets them"),
    ],
)
def test_admin_functions_are_closed(settings, peer, words):
    """In process and without a lifespan, so that no test listens beyond loopback."""

    async def ask():
        application = tenserve.create_app(tenserve.Settings(**settings))
        transport = httpx.ASGITransport(application, client=(peer, 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            refusal = await client.post("/v2/repository/models/digits/unload")
            metadata = await client.get("/v2/models/digits")
        await application.stop()
        return refusal, metadata

    refusal, metadata = asyncio.run(ask())
    assert (refusal.status_code, metadata.status_code) == (403, 200)
    assert words in refusal.json()["error"]
