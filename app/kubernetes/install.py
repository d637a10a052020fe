"""Puts the chart's Secrets in a cluster, and has the API server trust the webhook.

Helm does not own them, so they outlive an upgrade and an uninstall, and rendering the chart needs
no cluster and gives the same text each time.
"""

import base64
from collections.abc import Callable

from decamp.access import chart_secrets
from decamp.access.chart_secrets import Files
from decamp.errors import DecampError
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.kubernetes.api import Cluster

_WEBHOOKS = "MutatingWebhookConfiguration"


async def prepare_cluster(
    cluster: Cluster, fleet: str, nats_replicas: int, say: Callable[[str], None]
) -> None:
    servers = chart_secrets.nats_servers(cluster.namespace, nats_replicas)
    webhook = f"decamp-webhook.{cluster.namespace}.svc"
    makers: dict[str, Callable[[], Files]] = {
        "roster": lambda: chart_secrets.new_roster(fleet, servers),
        "image-key": chart_secrets.new_image_key,
        "http-token": chart_secrets.new_http_token,
        "webhook": lambda: chart_secrets.new_webhook_certificate(webhook),
    }
    kept = {}
    for name, make in makers.items():
        if (files := await _read(cluster, name)) is None:
            files = make()
            await cluster.create("Secret", _secret(cluster, name, files))  # It never overwrites.
            say(f"Made the Secret decamp-{name}.")
        kept[name] = files
    for name, files in chart_secrets.of_parts(kept["roster"], servers).items():
        if (found := await _read(cluster, name)) != files:
            write = cluster.create if found is None else cluster.update
            await write("Secret", _secret(cluster, name, files))
            say(f"Wrote the Secret decamp-{name}.")
    if not (authority := kept["webhook"].get("ca.crt")):
        raise DecampError("the Secret decamp-webhook has no ca.crt; add it, or delete the Secret")
    if configuration := await cluster.get(_WEBHOOKS, "decamp"):  # Before an install there is none.
        for entry in configuration["webhooks"]:
            entry["clientConfig"]["caBundle"] = _encode(authority)
        await cluster.update(_WEBHOOKS, configuration)
        say("The API server trusts the webhook.")


async def _read(cluster: Cluster, name: str) -> Files | None:
    if not (found := await cluster.get("Secret", f"decamp-{name}", cluster.namespace)):
        return None
    data = found.get("data", {})
    return {key: base64.b64decode(text).decode(errors="replace") for key, text in data.items()}


def _secret(cluster: Cluster, name: str, files: Files) -> KubernetesObject:
    labels = {"app.kubernetes.io/part-of": "decamp"}
    return {
        "metadata": {"name": f"decamp-{name}", "namespace": cluster.namespace, "labels": labels},
        "data": {key: _encode(text) for key, text in files.items()},
    }


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
