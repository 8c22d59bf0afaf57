"""A server on loopback that takes a webhook's requests."""

import contextlib
import http.server
import json
import threading

KEY = "T0000/B0000/correct-horse-battery"


class WebhookServer:
    """Gives the `answers` in order, and then 200. Each is a status with headers and a body, or "hang"."""

    def __init__(self, *answers):
        self.requests, self.events = [], []
        answers, self._closing = list(answers), threading.Event()
        server = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                server.requests.append(self)
                server.events.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                answer = answers.pop(0) if answers else (200, {}, b"ok")
                if answer == "hang":
                    server._closing.wait()
                    return
                status, headers, body = answer
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in {**headers, "Content-Length": len(body)}.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}/{KEY}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
