"""Object stores on loopback: moto's S3, and the part of GCS's JSON API that TensorStore uses."""

import contextlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse
import urllib.request

from moto.server import ThreadedMotoServer

BUCKET = "checkpoints"


class Gcs(http.server.BaseHTTPRequestHandler):
    """Serves one request at a time, so each is atomic."""

    def log_message(self, *_):
        pass

    def respond(self):
        url = urllib.parse.urlsplit(self.path)
        query, objects = dict(urllib.parse.parse_qsl(url.query)), self.server.objects
        name = query.get("name") or urllib.parse.unquote(url.path.partition("/o/")[2])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        generation, data = objects.get(name, (0, None))
        if not name:
            first, end = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
            return self.send(200, {"items": [{"name": n} for n in objects if first <= n < end]})
        if self.command != "POST" and data is None:
            return self.send(404, {})
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return self.send(412, {})
        if self.command == "DELETE":
            del objects[name]
            return self.send(204, b"")
        if self.command == "POST":
            generation, data = objects[name] = next(self.server.generations), body
            if name.endswith("unanswered/jtbe.json"):
                return self.send(503, {})  # The client retries a write that has succeeded.
        if query.get("alt") == "media":
            return self.send(200, data, generation)
        return self.send(200, {"name": name, "generation": str(generation), "size": str(len(data))})

    do_GET = do_POST = do_DELETE = respond

    def send(self, status, body, generation=0):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("x-goog-generation", str(generation))
        self.end_headers()
        self.wfile.write(data)


class Servers:
    """An S3 and a GCS server, each with one empty bucket, that stop when `stack` closes."""

    def __init__(self, stack):
        s3 = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        s3.start()
        stack.callback(s3.stop)
        self.s3_url = f"http://127.0.0.1:{s3.get_host_and_port()[1]}"
        self._ask_s3("PUT")

        self.gcs = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Gcs))
        self.gcs.socket.listen(128)
        self.gcs.objects, self.gcs.generations = {}, itertools.count(1)
        threading.Thread(target=self.gcs.serve_forever, daemon=True).start()
        stack.callback(self.gcs.shutdown)

    def _ask_s3(self, method):
        request = urllib.request.Request(f"{self.s3_url}/{BUCKET}", method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.read().decode()

    def names(self, scheme):
        """Returns the names of all the objects in the bucket."""
        if scheme == "gs":
            return list(self.gcs.objects)
        return re.findall("<Key>(.*?)</Key>", self._ask_s3("GET"))

    def environment(self):
        """Points clients here, with dummy credentials, and keeps them from metadata servers."""
        return {
            **dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], self.s3_url),
            **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy"),
            "AWS_SESSION_TOKEN": "dummy",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], "/dev/null"),
            "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{self.gcs.server_port}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
            "GCE_METADATA_ROOT": f"127.0.0.1:{self.gcs.server_port}",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(["no_proxy", "NO_PROXY"], "*"),
        }


@contextlib.contextmanager
def serving():
    with contextlib.ExitStack() as stack:
        yield Servers(stack)
