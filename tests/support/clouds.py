"""Stand-ins for the clouds, on loopback. They follow the documented protocols, and fail on cue."""

import collections
import contextlib
import hashlib
import json
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


def from_now(seconds, spelling="%Y-%m-%dT%H:%M:%SZ"):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).strftime(spelling)


class Server:
    """`mishaps` are done in turn to the next requests: a status, "drop", "half" or "redirect"."""

    def __init__(self):
        self.mishaps = collections.deque()
        self.broken = False
        self.requests = []
        self.changed = threading.Condition()
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with contextlib.suppress(OSError):
                    server._handle(self)

            do_PUT = do_POST = do_GET

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def fail(self, *mishaps):
        with self.changed:
            self.mishaps.extend(mishaps)
            self.changed.notify_all()

    def _handle(self, request):
        url = urlsplit(request.path)
        request.body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        self.requests.append(url.path)
        with self.changed:
            status, body, headers = self.answer(request, url.path, dict(parse_qsl(url.query)))
            injected = 503 if self.broken else self.mishaps.popleft() if self.mishaps else None
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
        if injected == "drop":
            return
        if injected == "redirect":
            status, headers = 307, {"Location": f"{self.url}/elsewhere"}
        elif isinstance(injected, int):
            status, body, headers = injected, b"out of order", {}
        request.send_response(status)
        for name, value in ({"Content-Length": len(body) + (injected == "half")} | headers).items():
            request.send_header(name, value)
        request.end_headers()
        request.wfile.write(body)


class Metadata(Server):
    def __init__(self, values):
        super().__init__()
        self.values = values

    def set(self, key, value):
        with self.changed:
            self.values[key] = value
            self.changed.notify_all()


class Aws(Metadata):
    def __init__(self, instance):
        super().__init__({"instance-id": instance, "events/maintenance/scheduled": []})
        self.tokens = set()

    def answer(self, request, path, query):
        if (request.command, path) == ("PUT", "/latest/api/token"):
            if not 0 < int(request.headers.get("X-aws-ec2-metadata-token-ttl-seconds", 0)) <= 21600:
                return 400, "", {}
            self.tokens.add(token := uuid.uuid4().hex)
            return 200, token, {}
        if request.headers["X-aws-ec2-metadata-token"] not in self.tokens:
            return 401, "", {}
        value = self.values.get(path.removeprefix("/latest/meta-data/"))
        return (404, "<html>Not Found</html>", {}) if value is None else (200, value, {})


class Gcp(Metadata):
    def __init__(self, name):
        super().__init__({"name": name, "preempted": "FALSE", "maintenance-event": "NONE"})
        self.waiting = set()

    def answer(self, request, path, query):
        if request.headers["Metadata-Flavor"] != "Google":
            return 403, "", {}
        key = path.removeprefix("/computeMetadata/v1/instance/")
        if self.values.get(key) is None:
            return 404, "", {}

        def etag():
            return hashlib.sha256(repr(self.values[key]).encode()).hexdigest()[:16]

        if query.get("wait_for_change") == "true":
            last, limit = query.get("last_etag", etag()), float(query.get("timeout_sec", 60))
            self.waiting.add(key)
            self.changed.wait_for(lambda: etag() != last or self.mishaps, limit)
            self.waiting.discard(key)
        return 200, self.values[key], {"ETag": etag(), "Metadata-Flavor": "Google"}


class Azure(Metadata):
    def __init__(self, name):
        super().__init__({"name": name, "Events": []})
        self.approved = []

    def answer(self, request, path, query):
        if request.headers["Metadata"] != "true" or "api-version" not in query:
            return 400, {"error": "Bad request"}, {}
        if path == "/metadata/instance/compute/name":
            return 200, self.values["name"], {}
        if request.command == "POST":
            self.approved += [each["EventId"] for each in json.loads(request.body)["StartRequests"]]
            return 200, "", {}
        return 200, {"DocumentIncarnation": 1, "Events": self.values["Events"]}, {}

    @staticmethod
    def event(id, type, *resources, seconds=30):
        due = from_now(seconds, "%a, %d %b %Y %H:%M:%S GMT")
        return {"EventId": id, "EventType": type, "Resources": resources, "NotBefore": due}


class Queue(Server):
    """SQS, with what its watcher uses of Auto Scaling and EC2 at the same endpoint."""

    def __init__(self):
        super().__init__()
        self.queue_url = f"{self.url}/111122223333/notices"
        self.messages = {}
        self.hooks = {}
        """For each active token, the actions taken on it."""
        self.reservations = {}
        self.denied = set()
        """The actions of SQS that the watcher has no right to."""
        self.first_received = {}
        self._hidden_until = {}

    def env(self, folder):
        """Keys of its own, and no way for botocore to look for others."""
        return {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-2",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_CONFIG_FILE": str(folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
            "no_proxy": "*",
        }

    def send(self, *bodies):
        with self.changed:
            for body in bodies:
                self.messages[uuid.uuid4().hex] = (
                    body if isinstance(body, str) else json.dumps(body)
                )
            self.changed.notify_all()

    def time_out_visibility(self):
        with self.changed:
            self._hidden_until.clear()
            self.changed.notify_all()

    def answer(self, request, path, query):
        if not request.headers.get("Authorization", "").startswith("AWS4-HMAC-SHA256"):
            return 403, "", {}
        if target := request.headers["X-Amz-Target"]:
            if (action := target.removeprefix("AmazonSQS.")) in self.denied:
                return 403, {"__type": "AccessDenied", "message": "not authorized"}, {}
            return 200, self._sqs(action, json.loads(request.body)), {}
        form = dict(parse_qsl(request.body.decode()))
        action = form["Action"]
        if action == "DescribeInstances":
            found = self.reservations.get(form["Filter.1.Value.1"], ())
            items = "".join(f"<item><instanceId>{each}</instanceId></item>" for each in found)
            item = f"<item><instancesSet>{items}</instancesSet></item>"
            sets = f"<reservationSet>{item}</reservationSet>"
            return 200, f"<{action}Response>{sets}</{action}Response>", {}
        taken = self.hooks.get(form["LifecycleActionToken"])
        if taken is None or "CompleteLifecycleAction" in taken:
            error = (
                "<Code>ValidationError</Code><Message>No active Lifecycle Action found</Message>"
            )
            return 400, f"<ErrorResponse><Error>{error}</Error></ErrorResponse>", {}
        taken.append(action)
        return 200, f"<{action}Response><{action}Result/></{action}Response>", {}

    def _sqs(self, action, said):
        def visible():
            return [key for key in self.messages if self._hidden_until.get(key, 0) < time.time()]

        if action == "GetQueueAttributes":
            return {"Attributes": {"ApproximateNumberOfMessages": str(len(self.messages))}}
        if action == "ReceiveMessage":
            self.changed.wait_for(
                lambda: visible() or self.mishaps, min(said["WaitTimeSeconds"], 1)
            )
            keys = [] if self.mishaps or self.broken else visible()[: said["MaxNumberOfMessages"]]
            self._hidden_until |= dict.fromkeys(keys, time.time() + said["VisibilityTimeout"])
            return {
                "Messages": [self._hand_out(key, said.get("AttributeNames", ())) for key in keys]
            }
        if action == "DeleteMessage":
            self.messages.pop(said["ReceiptHandle"], None)
        else:
            self._hidden_until[said["ReceiptHandle"]] = time.time() + said["VisibilityTimeout"]
        return {}

    def _hand_out(self, key, wanted):
        first = self.first_received.setdefault(key, time.time())
        known = {"ApproximateFirstReceiveTimestamp": f"{first * 1000:.0f}"}
        attributes = {name: known[name] for name in wanted}
        return {"ReceiptHandle": key, "Body": self.messages[key], "Attributes": attributes}
