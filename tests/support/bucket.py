"""A stand-in for S3 on loopback, which counts its requests and can be slow or throttle them."""

import bisect
import contextlib
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from decamp.executors.images.store import Access, open_store

PAGE = 1000
_WHEN = "<LastModified>2026-01-01T00:00:00.000Z</LastModified>"


class Bucket(ThreadingHTTPServer):
    """`requests` has a kind and a key for each. `refuse` may return a status for those two."""

    request_queue_size = 128

    def __init__(self, seconds_a_page=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.seconds_a_page = seconds_a_page
        self.objects, self.keys, self.requests = {}, [], []
        self.refuse = lambda kind, key: None
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def open(self, timeout=30):
        variables = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "AWS_METADATA_ENDPOINT": "http://127.0.0.1:1",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "secret",
        }
        before = dict(os.environ)
        try:
            access = Access(timeout=timeout, variables=variables)
            return open_store("s3://bucket", access, create=True)
        finally:
            os.environ.clear()
            os.environ.update(before)

    def add(self, objects):
        with self.lock:
            self.objects.update(objects)
            if len(objects) > 1:
                self.keys = sorted(self.objects)
            elif len(self.keys) < len(self.objects):
                bisect.insort(self.keys, *objects)

    def remove(self, key):
        with self.lock:
            if self.objects.pop(key, None) is not None:
                del self.keys[bisect.bisect_left(self.keys, key)]

    def count(self, kind, part=""):
        return sum(kind == each and part in key for each, key in self.requests)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        url = urlsplit(self.path)
        query, key = dict(parse_qsl(url.query)), unquote(url.path).removeprefix("/bucket")[1:]
        kind = "list" if "list-type" in query else self.command.lower()
        key = query.get("prefix", key)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((kind, key))
        if status := self.server.refuse(kind, key):
            answer = status, b"<Error><Code>SlowDown</Code></Error>", {}
        else:
            answer = getattr(self, f"_{kind}")(key, query, body)
        status, data, headers = answer
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(data), "ETag": '"1"', **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_PUT = do_POST = _serve

    def _put(self, key, query, body):
        self.server.add({key: body})
        return 200, b"", {}

    def _get(self, key, query, body):
        if (data := self.server.objects.get(key)) is None:
            return 404, b"", {}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return 200, data, {}
        first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
        if first > last:
            return 416, b"", {}
        return 206, data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"}

    def _post(self, key, query, body):
        doomed = re.findall("<Key>(.*?)</Key>", body.decode())
        for each in doomed:
            self.server.remove(each)
        deleted = "".join(f"<Deleted><Key>{each}</Key></Deleted>" for each in doomed)
        return 200, f"<DeleteResult>{deleted}</DeleteResult>".encode(), {}

    def _list(self, prefix, query, body):
        bucket = self.server
        time.sleep(bucket.seconds_a_page)
        with bucket.lock:
            at = bisect.bisect_left(bucket.keys, query.get("continuation-token", prefix))
            keys = [key for key in bucket.keys[at : at + PAGE + 1] if key.startswith(prefix)]
            text = "".join(
                f"<Contents><Key>{key}</Key><Size>{len(bucket.objects[key])}</Size>{_WHEN}</Contents>"
                for key in keys[:PAGE]
            )
        if keys[PAGE:]:
            text += f"<NextContinuationToken>{keys[PAGE]}</NextContinuationToken>"
        return 200, f"<ListBucketResult>{text}</ListBucketResult>".encode(), {}
