"""A server on loopback that takes alerts."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET_PATH = "hush-hush"


class Webhook(ThreadingHTTPServer):
    """While `is_open` is clear, it accepts connections and never answers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"json://127.0.0.1:{self.server_port}/{SECRET_PATH}"
        self.messages, self.status = [], 200
        self.is_open, self.was_called = threading.Event(), threading.Event()
        self.is_open.set()

    @property
    def text(self):
        return "\n".join(f"{message['title']}\n{message['message']}" for message in self.messages)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.was_called.set()
        if not self.server.is_open.is_set():
            self.server.is_open.wait()
            return
        if self.server.status == 200:
            self.server.messages.append(message)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def webhook():
    with Webhook() as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield server
        finally:
            server.is_open.set()
            server.shutdown()
            thread.join()
