from prometheus_client.parser import text_string_to_metric_families

from tests.support.calls import predict


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_what_happened(server):
    before = samples(server)
    predict(server, "embed", {"ids": [[1], [2], [3]]})
    predict(server, "embed", {"ids": [[99]]})
    predict(server, "made-up", {})
    after = samples(server)
    expected = {
        ("tenserve_requests_total", "1", "embed", "ok"): 1,
        ("tenserve_requests_total", "1", "embed", "invalid"): 1,
        ("tenserve_request_duration_seconds_count", "1", "embed"): 1,
        ("tenserve_queue_duration_seconds_bucket", "+Inf", "1", "embed"): 1,
        ("tenserve_batch_size_bucket", "1", "2.0", "embed"): 0,
        ("tenserve_batch_size_bucket", "1", "4.0", "embed"): 1,
        ("tenserve_refusals_total", "not_found"): 1,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    assert after["tenserve_model_memory_bytes", "1", "embed"] == 40
    assert not any("made-up" in key for key in after)


def test_every_example_in_the_openapi_document_runs(server):
    document = server.http.get("/openapi.json").json()
    for template, operations in document["paths"].items():
        ((method, operation),) = operations.items()
        if template.endswith("/unload"):
            continue
        examples = {p["name"]: p["example"] for p in operation["parameters"] if p["in"] == "path"}
        media = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        path = template.format(**examples)
        response = server.http.request(method, path, json=media.get("example"))
        assert response.status_code == 200, (path, response.text)
        assert response.headers["content-type"] in operation["responses"]["200"]["content"], path


def test_the_console_may_load_nothing_from_elsewhere(server):
    response = server.http.get("/")
    assert response.headers["content-type"].startswith("text/html")
    assert "default-src 'self'" in response.headers["content-security-policy"]
