"""A cluster's certificate authority, and the kubeconfig files that it signs for."""

import json
import subprocess

from support.programs import program

CONTROL = "10.200.0.1"
_API_NAMES = f"IP:{CONTROL},IP:10.96.0.1,DNS:kubernetes.default.svc,DNS:kubernetes.default"


def make_authority(folder):
    _certify(folder, "ca", "/CN=cluster")
    _sign(folder, "api", "/CN=api", "-addext", f"subjectAltName={_API_NAMES}")
    _certify(folder, "accounts", "/CN=accounts")


def kubeconfig(folder, name, user, group):
    """Write NAME.conf. It names its files relatively, so that they can be copied together."""
    _sign(folder, name, f"/O={group}/CN={user}")
    cluster = {"server": f"https://{CONTROL}:6443", "certificate-authority": "ca.crt"}
    identity = {"client-certificate": f"{name}.crt", "client-key": f"{name}.key"}
    content = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": identity}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / f"{name}.conf").write_text(json.dumps(content))
    (folder / f"{name}.conf").chmod(0o600)


def _sign(folder, name, subject, *options):
    authority = "-CA", folder / "ca.crt", "-CAkey", folder / "ca.key"
    _certify(folder, name, subject, *authority, "-addext", "basicConstraints=CA:FALSE", *options)


def _certify(folder, name, subject, *options):
    command = [program("openssl"), "req", "-x509", "-nodes", "-subj", subject, *options]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt"]
    subprocess.run(command, check=True, capture_output=True)
