"""`covey` as a process of its own that starts at once, since it is forked after the imports.

`forking.py serve` listens in the working directory, and `forking.py ARGUMENTS` is the command.
"""

import json
import multiprocessing
import os
import socket
import socketserver
import sys
from importlib import import_module

ADDRESS = "covey.socket"


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


class Task(socketserver.StreamRequestHandler):
    def handle(self):
        from covey.cli import main

        arguments, environment = json.loads(self.rfile.readline())
        os.environ.clear()
        os.environ.update(environment)
        child = multiprocessing.get_context("fork").Process(target=main, args=[arguments])
        child.start()
        child.join()
        self.wfile.write(b"%d" % child.exitcode)


if __name__ == "__main__" and sys.argv[1:] == ["serve"]:
    with Server(ADDRESS, Task) as server:
        for name in ("covey.training.phases", "transformers.models.llama.modeling_llama"):
            import_module(name)
        server.serve_forever()
elif __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(ADDRESS)
        channel.sendall(json.dumps([sys.argv[1:], dict(os.environ)]).encode() + b"\n")
        sys.exit(int(channel.recv(16)))
