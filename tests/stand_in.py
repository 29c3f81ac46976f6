"""An HTTP server on loopback whose answers come from a function, to stand in for a service."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes

    def json(self):
        return json.loads(self.body)


@contextmanager
def serving(answer):
    """Yields the URL. `answer(request)` returns (status, JSON or bytes), and maybe headers."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            url = urlsplit(self.path)
            query = dict(parse_qsl(url.query))
            status, data, *more = answer(Request(self.command, url.path, query, self.headers, body))
            content = data if isinstance(data, bytes) else json.dumps(data).encode()
            headers = {"content-type": "application/json", "content-length": len(content)}
            with suppress(ConnectionError):  # The client may have given up.
                self.send_response(status)
                for name, value in (headers | dict(*more)).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = do_PUT = handle_any

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
