"""Real shims for the containers of `pod_container`, with the test as their agent and engine.

Run as a script, this surveys the node, as an agent does.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

from decamp.events.commands import Activate, Prepare, Save, Stop
from decamp.events.model import JobSpec, MemberId, Owner
from decamp.events.pods import PodGroup, WaitingPod
from decamp.events.reports import Phase
from decamp.executors.agent.node import Settings, survey
from decamp.executors.linux import cgroup, processes
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.shim import standby
from decamp.executors.state.member_dir import MemberFolder, node_config_file, notify, replace

GROUP = PodGroup(
    id="g1", namespace="team", owner_kind="Job", owner="job", owner_uid="u1", container="job"
)


def until(*arguments):
    from support import bench  # The script does not have `support` on its path.

    return bench.until(*arguments)


class Shims(contextlib.ExitStack):
    def __init__(self, folder, wrapper=(), env=None):
        """Shims run under the words of `wrapper`, and with these further variables."""
        super().__init__()
        self.state_dir, self.store = folder / "state", folder / "store"
        self.wrapper, self.env = wrapper, os.environ | (env or {})
        self.serials, self._epochs = itertools.count(1), itertools.count(1)
        (self.state_dir / "members").mkdir(parents=True)
        survey = [*wrapper, sys.executable, "-P", __file__, self.state_dir, self.store]
        subprocess.run(survey, env=self.env, check=True)

    def member(self, pod, gpus=(), lease=None, **spec):
        member = Member(self, pod, MemberId(job="j1", epoch=next(self._epochs), rank=0))
        member.create(gpus, lease and lease(member.id), spec)
        self.callback(member.remove)
        return member


class Member:
    def __init__(self, shims, pod, id):
        self.shims, self.pod, self.id = shims, pod, id
        self.folder = MemberFolder(shims.state_dir / "members" / str(id))

    def create(self, gpus, lease, fields):
        user = int(processes.status(self.pod.launcher.pid)["Uid"].split()[0])
        owner = Owner(uid=user, gid=user, groups=(user,))
        spec = JobSpec(
            name="job", command=(), cwd="/home", owner=owner, gpus=len(gpus), pod=GROUP, **fields
        )
        waiting = WaitingPod(uid=self.pod.uid, gpus=gpus)
        self._prepare = {"spec": spec, "gpus": gpus, "pod": waiting, "lease": lease}
        self.folder.create()
        self.folder.pod.write_text(self.pod.container.model_dump_json())
        status = MemberStatus(phase=Phase.PREPARING, gpus=gpus, store_lease=lease)
        self.folder.record.write_text(status.model_dump_json())
        command = [*self.shims.wrapper, sys.executable, "-P", "-m", standby.MODULE]
        self.first_shim = subprocess.Popen(
            command, stdin=subprocess.PIPE, env=self.shims.env, start_new_session=True
        )
        with self.first_shim.stdin as folder:
            folder.write(bytes(self.folder.path))

    @property
    def status(self):
        return self.folder.read_record()

    def story(self):
        logs = (path.read_text()[-3000:] for path in self.folder.path.glob("*.log"))
        return "\n".join((repr(self.status), *self.pod.lines()[-9:], *logs))

    def send(self, kind, **fields):
        usual = {"node": "a", "incarnation": "", "expires": 0, "member": self.id}
        command = kind(serial=next(self.shims.serials), **usual | fields)
        replace(self.folder.command_file(command.serial), command.model_dump_json().encode())
        notify(self.folder.shim_fifo)
        return command

    def answer(self, command):
        until(lambda: self.status.answered >= command.serial or self.status.phase.gone, self.story)
        return self.status

    def await_end(self):
        until(lambda: self.status.phase.gone, self.story)
        return self.status

    def prepare(self, image=None, **fields):
        return self.answer(self.send(Prepare, image=image, **self._prepare | fields))

    def activate(self):
        return self.answer(self.send(Activate))

    def start(self, image=None, **fields):
        assert self.prepare(image, **fields).phase is Phase.PREPARED, self.story()
        assert self.activate().phase in (Phase.RUNNING, Phase.EXITED), self.story()
        return self

    def save(self, method="criu", *, final=False):
        """Return the image of a save that must succeed."""
        image = self.answer(self.send(Save, method=method, final=final)).image
        assert image, self.story()
        return image

    def stop(self, **fields):
        return self.answer(self.send(Stop, **fields))

    def kill_shim(self):
        """Kill the first shim. Its standby starts the next."""
        self.first_shim.send_signal(signal.SIGKILL)
        self.first_shim.wait()

    def remove(self):
        self.stop()
        self.first_shim.wait()
        until(lambda: cgroup.remove(self.status.cgroups), self.story)


if __name__ == "__main__":
    state_dir = Path(sys.argv[1])
    settings = Settings(node="a", state_dir=state_dir, store=sys.argv[2], allow_root=True)
    node_config_file(state_dir).write_text(survey(settings, "", False)[1].model_dump_json())
