"""Run `covey serve` in this process, and a proxy in front of it that misbehaves on request."""

import os
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import httpx

KEY = "tml-a-key-for-tests"
WAIT = 120


@contextmanager
def server(folder, out, *overrides):
    """Yields its URL."""
    from covey.config.serve import read
    from covey.serve.server import bind_socket, build_server, url_of

    settings = read(folder, [f"out={out}", "device=cpu", "dtype=float32", *overrides])
    with bind_socket("127.0.0.1", 0) as listener, build_server(settings, KEY) as running:
        listener.listen()
        thread = threading.Thread(target=running.run, args=([listener],))
        url = url_of(listener)
        thread.start()
        try:
            yield url
        finally:
            running.should_exit = True
            thread.join()


def aimed_at(url, key=KEY):
    """The environment in which the SDK talks to this server, and to nothing else."""
    variables = {"TINKER_BASE_URL": url, "TINKER_API_KEY": key, "TINKER_TELEMETRY": "0"}
    return mock.patch.dict(os.environ, variables | {"NO_PROXY": "127.0.0.1"})


@contextmanager
def proxy(url, fault=lambda route, attempt: None, rewrite=lambda route, body: body):
    """Yields its URL, and a count of the faults by (route, fault).

    `fault` gets the path's last part and how often this same request has come before. It returns
    None, or: 429, 500 (the server never sees the request); "500 after", "drop", "delay" (the
    server does, and its reply is spoilt); "twice" (the server gets it again, late).
    """
    attempts, faults, lock = Counter(), Counter(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            route = self.path.partition("?")[0].rpartition("/")[2]
            with lock:
                chosen = fault(route, attempts[self.path, body])
                attempts[self.path, body] += 1
                faults[route, chosen] += 1
            if chosen in (429, 500):
                return self.answer(chosen)
            reply = self.forward(rewrite(route, body))
            if chosen == "delay":
                time.sleep(0.5)
            if chosen == "500 after":
                self.answer(500)
            elif chosen != "drop":
                self.answer(reply.status_code, reply.content, reply.headers["content-type"])
            if chosen == "twice":
                time.sleep(0.3)
                self.forward(body)

        do_GET = do_POST = do_PUT = do_DELETE = handle_any

        def forward(self, body):
            names = ("host", "content-type", "x-api-key")
            headers = {name: self.headers[name] for name in names if name in self.headers}
            return upstream.request(self.command, self.path, content=body, headers=headers)

        def answer(self, status, body=b"{}", kind="application/json"):
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("content-type", kind)
                self.send_header("content-length", str(len(body)))
                self.send_header("connection", "close")
                self.send_header("retry-after-ms", "10")
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    upstream = httpx.Client(base_url=url, timeout=WAIT, trust_env=False)
    with upstream, Server(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}", faults
        finally:
            listening.shutdown()
