"""Single attempts, against real receivers that behave well and badly."""

import json
import os
import ssl
import time
from email.utils import formatdate

import pytest

from decamp.access.certificates import Authority
from decamp.events.cloudevents import unwrap
from decamp.policy.calls import post
from decamp.policy.calls.attempt import Result, attempt
from decamp.rules import RulesError, parse_rules
from decamp.rules.schema import Webhook
from support.webhooks import SECRET, call, endless, status

OK = b"HTTP/1.1 200 OK\r\n"


def send(sent=None, seconds=30.0, **webhook):
    result = attempt(sent or call(), Webhook(**webhook), "/decamp/test", seconds)
    assert SECRET not in result.error and "127.0.0.1" not in result.error
    return result


def test_the_body_is_a_structured_cloud_event(hooks):
    hook = hooks()
    assert send(url=hook.url) == Result()
    (posted,) = hook.posts
    assert posted.path == f"/{SECRET}?key={SECRET}" and "Authorization" not in posted.headers
    assert posted.headers["Content-Type"] == "application/cloudevents+json; charset=utf-8"
    data, identity = unwrap(json.dumps(posted.body).encode(), dict(posted.headers))
    assert identity == "/decamp/test#1"
    assert posted.body == {
        "specversion": "1.0",
        "id": "1",
        "source": "/decamp/test",
        "type": "decamp.job.waiting",
        "subject": "train",
        "time": "2027-01-01T00:00:00.250Z",
        "datacontenttype": "application/json",
        "data": data,
    }
    assert data == call().data.model_dump(mode="json")


def test_slack_gets_users_text_only_as_plain_text_that_fits(hooks):
    hook = hooks()
    job, labels = "<!channel> *x*", {f"@here{n}": "&" * 1000 for n in range(4)}
    sent = call(job=job, message="<https://evil.example|see>\n\u202e", labels=labels)
    assert send(sent, url=hook.url, format="slack") == Result()
    (body,) = hook.bodies
    section, context = body.pop("blocks")
    assert body == {"text": "decamp: tell"}
    first, second = section["text"], *context["elements"]
    assert first["text"] == r"&lt;!channel&gt; *x*: &lt;https://evil.example|see&gt;\n\u202e"
    assert len(second["text"]) <= 3000 and second["text"].endswith("&amp;…")
    assert {(each["type"], each["emoji"]) for each in (first, second)} == {("plain_text", False)}


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (lambda: endless(OK + b"\r\n", b"x" * 65536), ""),
        (lambda: [b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n", *status(202)], ""),
        (lambda: endless(b"HTTP/1.1 500 No\r\n\r\n", b"x" * 65536), "500 Internal Server Error"),
        (lambda: endless(OK + b"A: ", b"x" * 65536), "headers are over the limit of 64.0 KiB"),
        (lambda: endless(OK, b"A: b\r\n"), "not valid HTTP"),
        (lambda: endless(b"", b"HTTP/1.1 102 Wait\r\n\r\n" * 99), "headers are over the limit"),
        (lambda: [f"{SECRET}\r\n".encode()], "not valid HTTP"),
        (lambda: [], "closed the connection without an answer"),
        (lambda: status(401), "401 Unauthorized; check the token"),
        (lambda: status(599), "answered 599"),
    ],
)
def test_only_a_2xx_counts_and_a_flood_is_cut_short(hooks, answer, error):
    result = send(url=hooks(lambda _: answer()).url)
    assert error in result.error and bool(error) == bool(result.error)


@pytest.mark.parametrize("answer", [None, endless(OK + b"A: ", b"x", 0.02)], ids=["hang", "drip"])
def test_an_attempt_has_one_deadline(hooks, answer):
    result = send(seconds=0.3, url=hooks(lambda _: answer).url)
    assert result.error == "the receiver did not answer in time"


def test_a_refused_connection_says_so(hooks):
    assert send(url=hooks(listening=False).url).error.endswith("Connection refused")


@pytest.mark.parametrize("code", [301, 302, 307, 308])
def test_no_redirect_is_followed(hooks, code):
    elsewhere = hooks()
    hook = hooks(lambda _: status(code, f"Location: {elsewhere.url}"))
    assert "no redirect is followed" in send(url=hook.url).error
    assert not elsewhere.posts


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), ("9" * 400, 600), ("-1", 0), ("nan", 0), (formatdate(time.time() + 86400), 600)],
    ids=["seconds", "huge", "negative", "nonsense", "date"],
)
def test_retry_after_is_bounded(hooks, header, seconds):
    hook = hooks(lambda _: status(429, f"Retry-After: {header}"))
    assert send(url=hook.url).retry_after == seconds


def test_the_certificate_and_its_name_are_verified(hooks, tmp_path, monkeypatch, request):
    authority, pem = Authority(), tmp_path / "server.pem"

    def serving(host):
        pem.write_text("".join(authority.issue(host)))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem)
        return hooks(tls=context)

    right, wrong = serving("127.0.0.1"), serving("other.example")
    request.addfinalizer(post._tls.cache_clear)
    assert "certificate is refused" in send(url=right.url).error and not right.posts
    pem.write_text(authority.certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    post._tls.cache_clear()
    assert send(url=right.url) == Result()
    assert "mismatch" in send(url=wrong.url).error and not wrong.posts


def test_a_proxy_is_used_except_for_loopback(hooks, monkeypatch):
    proxy, hook = hooks(), hooks()
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("no_proxy", "")
    assert send(url="http://bücher.example/é?a=%20") == send(url=hook.url) == Result()
    assert [each.path for each in proxy.posts] == ["http://xn--bcher-kva.example/%C3%A9?a=%20"]


@pytest.mark.parametrize(
    ("encoding", "end"),
    [("utf-8", "\n\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "")],
)
def test_files_are_read_as_people_save_them(hooks, tmp_path, encoding, end):
    hook, url, token = hooks(), tmp_path / "url", tmp_path / "token"
    url.write_bytes((hook.url + end).encode(encoding))
    token.write_bytes((SECRET + end).encode(encoding))
    assert send(url_file=str(url), token_file=str(token)) == Result()
    assert hook.posts[0].headers["Authorization"] == f"Bearer {SECRET}"


@pytest.mark.parametrize(
    ("key", "content", "error"),
    [
        ("token_file", None, "No such file"),
        ("token_file", os.mkfifo, "not a regular file"),
        ("token_file", b"\n", "must hold one line, and has none"),
        ("token_file", f"{SECRET}\nHost: x".encode(), "must hold one line, and has 2"),
        ("token_file", f"Bearer {SECRET}".encode(), "no 'Bearer'"),
        ("token_file", b"\xff" + SECRET.encode(), "save it as UTF-8"),
        pytest.param("token_file", b"x" * 70_000, "over the limit", id="huge"),
        ("url_file", f"file:///{SECRET}".encode(), "must be an address such as"),
        ("url_file", f"http://me:{SECRET}@localhost/".encode(), "must not hold a user"),
    ],
)
def test_an_unusable_file_is_named_and_not_repeated(hooks, tmp_path, key, content, error):
    hook, file = hooks(), tmp_path / "file"
    if callable(content):
        content(file)
    elif content:
        file.write_bytes(content)
    said = send(**{key: str(file)}, **({} if key == "url_file" else {"url": hook.url})).error
    assert error in said and f"{key} {file}" in said and not hook.posts


@pytest.mark.parametrize(
    "written", ["%s", "{%s}", "[%s]", "{url: x%s}", "{url_file: %s}", "{url: %s, token: %s}"]
)
def test_a_mistake_in_a_rule_does_not_repeat_the_address(written):
    value = written.replace("%s", f"https://h.example/{SECRET}")
    with pytest.raises(RulesError) as raised:
        parse_rules(f"rules:\n- name: a\n  on: job.ended\n  call: {value}")
    assert SECRET not in str(raised.value)
