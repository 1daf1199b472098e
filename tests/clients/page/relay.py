"""Stands between the page and a real server, so that a test can write the model's words at its own pace."""

import json
import queue
import threading
import urllib.error
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Stream:
    """One request for an answer."""

    def __init__(self, request):
        self.request = request
        self.events = queue.Queue()

    def say(self, text, field="content"):
        self.events.put(json.dumps({"choices": [{"delta": {field: text}}]}))

    def end(self, text=""):
        self.say(text)
        self.events.put("[DONE]")
        self.break_off()

    def break_off(self):
        self.events.put(None)

    @property
    def contents(self):
        return [message["content"] for message in self.request["messages"]]


class Relay(ThreadingHTTPServer):
    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream = server
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.streams = queue.Queue()
        self.props = {}
        """Fields that replace those of the server's /props."""
        self.metrics = None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            with urllib.request.urlopen(self.server.upstream + self.path) as response:
                body, headers = response.read(), response.headers
        except urllib.error.HTTPError as error:
            return self.send_error(error.code)
        if self.path == "/props":
            body = json.dumps(json.loads(body) | self.server.props).encode()
        elif self.path == "/metrics" and self.server.metrics:
            body = self.server.metrics.encode()
        self.send_response(200)
        for name, value in headers.items():
            if name.lower() != "content-length":
                self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)

    def do_POST(self):
        stream = Stream(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.server.streams.put(stream)
        with suppress(ConnectionError):
            for data in iter(stream.events.get, None):
                self.wfile.write(f"data: {data}\n\n".encode())

    def log_message(self, *_):
        pass
