"""A server with a model for each kind of page, and a browser that can reach only loopback."""

import json
import os

import pytest
from playwright.sync_api import expect

from tenserve.serving.repository.discovery import DEMO
from tests.support.browser import CHROMIUM, chromium
from tests.support.hostile import HTML
from tests.support.oracle import parse
from tests.support.server import PATIENCE, serving

expect.set_options(timeout=PATIENCE * 1000)

LAYERS = " ".join(
    f'["/encoder/layer.{i}/intermediate/dense/Softmax"] v{i + 1} = Softmax(v{i})'
    for i in range(200)
)
MODELS = {
    "echo": """g (float[batch, width] x, int64[batch] ids)
        => (float[batch, width] y, int64[batch] n) { y = Identity(x) n = Identity(ids) }""",
    "classes": """g (float[batch, 3] x) => (float[batch, 3] scores, int64[batch] best)
        { scores = Identity(x) best = ArgMax<axis=1, keepdims=0>(x) }""",
    "maps": """g (float[n, 2] x, seq(float[k]) parts) => (y, same) {
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(x)
        same = Identity(parts)
    }""",
    "words": "g (string[batch, n] x) => (string[batch, n] y) { y = Identity(x) }",
    "stream": """g (float[?, ?] sound, float[2, ?, 128] state, float[1, 256] more, int64 sr) => (y)
        { y = Neg(sound) }""",
    "huge": """g (int64[2] size) => (y) <float fill = {0.12345678}>
        { [spread] y = Expand(fill, size) }""",
    "slow": """g (int64 trips) => (y) <float zero = {0}, bool yes = {1}> {
        y = Loop(trips, yes, zero) <body = b (i, go, a) => (again, next)
            { again = Identity(go) next = Cos(a) }>
    }""",
    "deep": f"g (float[n, 4] v0) => (v200) {{ {LAYERS} }}",
    "branches": """g (float[n] x, bool flag) => (y) {
        [first] a = Relu(x)
        [choose] y = If(flag) <
            then_branch = t () => (b) { [wave] b = Sin(a) },
            else_branch = e () => (d) { [flip] c = Neg(a) [grow] d = Exp(c) }
        >
    }""",
}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, text in MODELS.items():
        (folder / f"{name}.onnx").write_bytes(parse(text, domains={"ai.onnx.ml": 1}))
    labels = json.dumps(["cat", HTML, "=1+1"])
    (folder / "classes.toml").write_text(f"labels.scores = {labels}")
    with serving(DEMO, folder) as server:
        yield server


@pytest.fixture(scope="module")
def tab():
    """A module's tests share one, since a new tab costs more than most tests do."""
    if CHROMIUM is None and "CI" not in os.environ:
        pytest.skip("chromium is not on PATH")
    with chromium() as browser:
        tab = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        tab.set_default_timeout(PATIENCE * 1000)
        yield tab


@pytest.fixture
def errors():
    """What the browser logged, such as a blocked request. A test removes those that it expects."""
    errors = []
    yield errors
    assert errors == []


@pytest.fixture
def page(tab, errors):
    listeners = {
        "pageerror": lambda error: errors.append(error.message),
        "console": lambda message: errors.append(message.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 720})
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.evaluate("addEventListener('pagehide', () => sessionStorage.clear())")
    tab.goto("about:blank")
