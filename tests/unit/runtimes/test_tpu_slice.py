import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from harness.launching import free_port
from rankrun.runtimes.tpu import Slice, _slice_metadata, find_slice

ATTRIBUTES = {
    "tpu-env": "WORKER_ID: '1'\nTPU_PROCESS_BOUNDS: '1,1,2'\nTPU_CHIPS_PER_PROCESS_BOUNDS: '2,2,1'\n",
    "worker-network-endpoints": "a:1:192.0.2.1,b:2:192.0.2.2",
}


@pytest.fixture(autouse=True)
def new_launch():
    _slice_metadata.cache_clear()


@pytest.fixture
def metadata():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            text = attributes.get(self.path.removeprefix("/computeMetadata/v1/instance/attributes/"))
            if attributes.get("busy"):
                attributes["busy"] -= 1
                return self.send_error(503)
            self.send_response(200 if text and self.headers["Metadata-Flavor"] == "Google" else 404)
            self.end_headers()
            return self.wfile.write((text or "").encode())

    attributes = dict(ATTRIBUTES)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield attributes, {"GCE_METADATA_IP": f"127.0.0.1:{server.server_port}"}
        server.shutdown()


def test_from_the_metadata_server(metadata):
    attributes, environ = metadata
    assert find_slice(environ) == Slice(("192.0.2.1", "192.0.2.2"), 1, (1, 1, 2), (2, 2, 1))
    assert find_slice({**environ, "TPU_SKIP_MDS_QUERY": "0"}) == Slice()
    attributes.clear()
    assert find_slice(environ).worker == 1  # a launch asks the server only once
    _slice_metadata.cache_clear()
    assert find_slice(environ) is None


def test_no_server():
    assert find_slice({"GCE_METADATA_IP": f"127.0.0.1:{free_port()}"}) is None


def test_from_gkes_variables():
    found = find_slice({"TPU_WORKER_HOSTNAMES": "w0", "TPU_WORKER_ID": "0", "MEGASCALE_NUM_SLICES": "2"})
    assert (found.hosts, found.spans_hosts) == (("w0",), True)


def test_a_busy_server_is_asked_again(metadata):
    attributes, environ = metadata
    attributes["busy"] = 2
    assert find_slice(environ).worker == 1


def test_the_lists_of_addresses_come_first_as_in_jax(tmp_path):
    environ = {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1", "TPU_PROCESS_ADDRESSES": "c:8471,d:8471"}
    assert find_slice(environ).hosts == ("c", "d")
    (path := tmp_path / "addresses").write_text("\ufeffe:8471, f:8471\r\n")
    assert find_slice({**environ, "TPU_PROCESS_ADDRESSES_PATH": str(path)}).hosts == ("e", "f")
    assert find_slice({**environ, "TPU_PROCESS_ADDRESSES": "c:8476,c:8477"}).hosts == ("a", "b")


@pytest.mark.parametrize("name", ["TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"])
def test_a_worker_that_is_confined_is_a_slice_of_its_own(name):
    assert not find_slice({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1", name: "1,1,1"}).spans_hosts


def test_addresses_alone_do_not_say_which_worker_this_is(metadata):
    _, environ = metadata
    assert find_slice({**environ, "TPU_PROCESS_ADDRESSES": "c:8476,d:8476"}).worker == 1
    assert find_slice({**environ, "TPU_PROCESS_ADDRESSES_PATH": "/no/such/file"}).worker == 1


def test_a_server_that_keeps_failing_is_waited_for_once(metadata, monkeypatch):
    attributes, environ = metadata
    monkeypatch.setattr("rankrun.runtimes.tpu._RETRY_SECONDS", 0)
    attributes["busy"] = 100
    assert find_slice(environ) is None
    left = attributes["busy"]
    assert (find_slice(environ), attributes["busy"]) == (None, left)
