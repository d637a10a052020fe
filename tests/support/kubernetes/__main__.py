"""Keeps a cluster up by hand, for at most four hours. STATE becomes a link to its folder.

python tests/support/kubernetes up STATE [--nodes N] [--gpus N] [--shared] [--images job,nats]
python tests/support/kubernetes kubectl|helm STATE ARGUMENTS...
python tests/support/kubernetes on STATE NODE|control COMMAND...
python tests/support/kubernetes reload-image STATE [job|torch|nats|decamp]...
python tests/support/kubernetes kill-node|start-node STATE NODE
python tests/support/kubernetes diagnosis|down STATE
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.pop(0)
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from support.kubernetes import images
from support.kubernetes.cluster import Cluster


def _named(names):
    return [getattr(images, name.upper()) for name in names]


def _up(state, arguments):
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--shared", action="store_true")
    parser.add_argument("--images", default="job,nats,decamp")
    asked = parser.parse_args(arguments)
    if state.exists():
        sys.exit(f"{state} exists already")
    cluster = Cluster(asked.nodes, _named(asked.images.split(",")), asked.gpus, asked.shared)
    state.unlink(missing_ok=True)
    state.symlink_to(cluster.start(detached=True).folder)


def main(verb, state, *arguments):
    state = Path(state)
    if verb == "up":
        _up(state, arguments)
        return
    cluster = Cluster.attach(state)
    match verb, *arguments:
        case ("kubectl" | "helm" as tool, *rest):
            os.execvpe("env", ["env", *cluster.entering("control"), tool, *rest], cluster.env)
        case ("on", node, *command):
            os.execvpe("env", ["env", *cluster.entering(node), *command], cluster.env)
        case ("reload-image", *names):
            cluster.load(*_named(names or ["decamp"]))
        case ("kill-node", node):
            cluster.kill_node(node)
        case ("start-node", node):
            cluster.start_node(node)
        case ("diagnosis",):
            print(cluster.diagnosis())
        case ("down",):
            cluster.close()
            state.unlink()
        case _:
            sys.exit(__doc__)


if len(sys.argv) < 3:
    sys.exit(__doc__)
main(*sys.argv[1:])
