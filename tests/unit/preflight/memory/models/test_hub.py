import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rankrun_preflight.memory.models import HubUnavailableError, ModelError, read_model

TOKEN = "hf_made_up_for_this_test"
CONFIG = "/org/name/resolve/main/config.json"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        answer = self.server.answers.get(self.path, (404, {"X-Error-Code": "EntryNotFound"}))
        if answer == "stall":
            self.server.closing.wait()
            return
        status, headers = answer if isinstance(answer, tuple) else (200, {})
        self.send_response(status, TOKEN)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *message):
        pass


@pytest.fixture
def serve():
    servers = []

    def serve():
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.answers, server.requests, server.closing = {}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        servers.append(server)
        return server

    yield serve
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def hub(serve, monkeypatch, tmp_path):
    hub = serve()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    for name, value in {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    return hub


@pytest.mark.parametrize(
    ("name", "path"),
    [("org/name", CONFIG), ("name@refs/pr/1", "/name/resolve/refs%2Fpr%2F1/config.json")],
)
def test_only_the_config_is_fetched(name, path, hub, llama):
    hub.answers[path] = llama
    assert read_model(name).parameters == 70_553_706_496
    assert hub.requests == [(path, f"Bearer {TOKEN}")]


def test_a_pipeline(hub):
    hub.answers["/org/name/resolve/main/model_index.json"] = {"_class_name": "P", "net": ["diffusers", "N"]}
    hub.answers["/org/name/resolve/main/net/config.json"] = {"_class_name": "FluxTransformer2DModel"}
    model = read_model("org/name")
    assert (model.is_pipeline, model.parameters) == (True, 11_891_178_560)


@pytest.mark.parametrize("name", ["org/name", "org/name@abc123"])
def test_the_cache_comes_first(name, hub, llama, save_weights, tmp_path):
    weights = save_weights("hf/hub/models--org--name/snapshots/abc123/model.safetensors", {"w": ("F32", 2)})
    weights.with_name("config.json").write_text(json.dumps(llama))
    (weights.parents[2] / "refs").mkdir()
    (weights.parents[2] / "refs/main").write_text("abc123")
    assert read_model(name).stored_bytes == read_model(name, offline=True).stored_bytes == 8
    assert not hub.requests


def test_offline_makes_no_request(hub, monkeypatch):
    with pytest.raises(HubUnavailableError, match="not in the hub's cache"):
        read_model("org/name", offline=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(HubUnavailableError, match="not in the hub's cache"):
        read_model("org/name")
    assert not hub.requests


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [
        ((403, {"X-Error-Code": "GatedRepo"}), HubUnavailableError, "gated: accept its terms"),
        ((401, {}), ModelError, "not a file, a directory or a model on the hub"),
        ((404, {"X-Error-Code": "RevisionNotFound"}), ModelError, "no revision main"),
        ((404, {}), ModelError, "has no config.json"),
        ((503, {}), HubUnavailableError, "HTTP 503"),
        ("stall", HubUnavailableError, "cannot be reached .no answer in"),
    ],
)
def test_refusals_name_the_cause_and_not_the_token(answer, kind, cause, hub, monkeypatch):
    hub.answers[CONFIG] = answer
    if answer == "stall":
        monkeypatch.setattr("rankrun_preflight.memory.models.hub.TIMEOUT_SECONDS", 0.05)
    with pytest.raises(ModelError, match=cause) as caught:
        read_model("org/name")
    assert caught.type is kind
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize("variable", ["HF_TOKEN", "HF_ENDPOINT"])
def test_a_malformed_setting_is_not_shown(variable, hub, monkeypatch):
    with_password = hub.url.replace("//", f"//me:{TOKEN}@")
    monkeypatch.setenv(variable, f"{TOKEN}\nmore" if variable == "HF_TOKEN" else with_password)
    with pytest.raises(ModelError, match=variable) as caught:
        read_model("org/name")
    assert TOKEN not in str(caught.value)


def test_the_token_follows_a_redirect_only_within_the_hub(hub, serve, llama):
    storage = serve()
    hub.answers = {
        CONFIG: (307, {"Location": "/moved"}),
        "/moved": (302, {"Location": f"{storage.url}/blob"}),
    }
    storage.answers["/blob"] = llama
    assert read_model("org/name").exact
    assert (hub.requests[-1], storage.requests) == (("/moved", f"Bearer {TOKEN}"), [("/blob", None)])
