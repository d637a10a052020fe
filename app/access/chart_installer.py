"""Puts the chart's Secrets in a cluster, and has the API server trust the webhook.

Helm does not own them, so they outlive an upgrade and an uninstall, and rendering the chart needs
no cluster and gives the same text each time.
"""

import base64
from collections.abc import Callable, Iterator

import httpx2
from lightkube import ApiError, Client, ConfigError
from lightkube.generic_resource import (
    GenericNamespacedResource,
    create_global_resource,
    create_namespaced_resource,
)

from decamp.access import chart_secrets
from decamp.access.chart_secrets import Files
from decamp.errors import DecampError

_SECRET = create_namespaced_resource("", "v1", "Secret", "secrets")
_WEBHOOKS = create_global_resource(
    "admissionregistration.k8s.io",
    "v1",
    "MutatingWebhookConfiguration",
    "mutatingwebhookconfigurations",
)


def install(fleet: str, nats_replicas: int) -> Iterator[str]:
    """Work in the pod's own namespace, and yield a line about each object."""
    try:
        yield from _install(Client(), fleet, nats_replicas)
    except ApiError as error:
        status = error.status
        raise DecampError(f"the API server answers {status.code}: {status.message}") from None
    except httpx2.HTTPError as error:
        raise DecampError(f"no answer from the API server: {str(error) or 'timed out'}") from None
    except ConfigError as error:
        raise DecampError(f"{error}; run this in a pod, or set KUBECONFIG") from None


def _install(client: Client, fleet: str, nats_replicas: int) -> Iterator[str]:
    servers = chart_secrets.nats_servers(client.namespace, nats_replicas)
    webhook = f"decamp-webhook.{client.namespace}.svc"
    makers: dict[str, Callable[[], Files]] = {
        "roster": lambda: chart_secrets.new_roster(fleet, servers),
        "image-key": chart_secrets.new_image_key,
        "http-token": chart_secrets.new_http_token,
        "webhook": lambda: chart_secrets.new_webhook_certificate(webhook),
    }
    kept = {}
    for name, make in makers.items():
        if (files := _read(client, name)) is None:
            client.create(_secret(name, files := make()))  # It fails rather than overwrite.
            yield f"made the Secret decamp-{name}"
        kept[name] = files
    for name, files in chart_secrets.of_parts(kept["roster"], servers).items():
        if (found := _read(client, name)) != files:
            (client.create if found is None else client.replace)(_secret(name, files))
            yield f"wrote the Secret decamp-{name}"
    if "ca.crt" not in kept["webhook"]:
        raise DecampError("the Secret decamp-webhook has no ca.crt; add it, or delete the Secret")
    if _trust(client, kept["webhook"]["ca.crt"]):
        yield "the API server trusts the webhook"


def _trust(client: Client, authority: str) -> bool:
    """Return False before the install, when there is no webhook yet."""
    try:
        found = client.get(_WEBHOOKS, "decamp")
    except ApiError as error:
        if error.status.code == 404:
            return False
        raise
    trusting = {"clientConfig": {"caBundle": _encode(authority)}}
    patch = {"webhooks": [{"name": each["name"]} | trusting for each in found["webhooks"]]}
    client.patch(_WEBHOOKS, "decamp", patch)
    return True


def _read(client: Client, name: str) -> Files | None:
    try:
        data = client.get(_SECRET, f"decamp-{name}").get("data", {})
    except ApiError as error:
        if error.status.code == 404:
            return None
        raise
    return {key: base64.b64decode(text).decode(errors="replace") for key, text in data.items()}


def _secret(name: str, files: Files) -> GenericNamespacedResource:
    metadata = {"name": f"decamp-{name}", "labels": {"app.kubernetes.io/part-of": "decamp"}}
    return _SECRET(metadata=metadata, data={key: _encode(text) for key, text in files.items()})


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
