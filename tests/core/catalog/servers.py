"""Servers on loopback for the tests of sharing."""

import json
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager

from werkzeug.serving import WSGIRequestHandler, make_server

HOST = "127.0.0.1"
ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"


class _QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


class Server:
    """Serves `app` one request at a time, since moto's conditional write is not thread-safe.

    `hook` gets each request's WSGI environment. If it returns a status, that is the response.
    """

    def __init__(self, app):
        self.app, self.hook, self.lock = app, None, threading.Lock()
        self.server = make_server(HOST, 0, self, threaded=True, request_handler=_QuietHandler)
        self.url = f"http://{HOST}:{self.server.server_port}"

    def __call__(self, environment, start_response):
        if self.hook and (status := self.hook(environment)):
            environment["wsgi.input"].read(int(environment.get("CONTENT_LENGTH") or 0))
            start_response(status, [("Content-Length", "0")])
            return []
        with self.lock:
            return list(self.app(environment, start_response))

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()


def wait_until(predicate, timeout=60):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


@contextmanager
def run_seaweedfs(directory):
    """Run SeaweedFS with its S3 gateway, and yield the gateway's URL."""
    services = [f"{s}.port{p}" for s in ("master", "volume", "filer", "s3") for p in ("", ".grpc")]
    with ExitStack() as stack:
        ports = {
            service: stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1]
            for service in services
        }
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-s3", "-s3.config=s3.json", "-dir=.", f"-ip={HOST}"]
    command += [f"-ip.bind={HOST}", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=1000"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{service}={port}" for service, port in ports.items()]
    with (directory / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
    try:
        wait_until(lambda: process.poll() is not None or is_listening(ports["s3.port"]))
        assert process.poll() is None, (directory / "log").read_text()
        yield f"http://{HOST}:{ports['s3.port']}"
    finally:
        process.kill()
        process.wait()
