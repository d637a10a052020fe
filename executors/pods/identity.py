"""What a pod's job runs as. A restored job has the credentials in its image, not the new pod's."""

from typing import Self

from decamp.events.reports import FailureKind
from decamp.events.values import Model
from decamp.executors.linux import processes
from decamp.executors.pods.container import PodContainer
from decamp.executors.protocol.failures import Failed

_CREDENTIALS = {
    "Uid": "user",
    "Gid": "group",
    "Groups": "supplementary groups",
    "CapEff": "capabilities",
    "CapBnd": "bounding capabilities",
    "NoNewPrivs": "no-new-privileges flag",
    "Seccomp": "seccomp mode",
}


class Identity(Model):
    image_id: str
    credentials: dict[str, str]
    """The launcher's, by their names in /proc/PID/status."""

    @classmethod
    def of(cls, container: PodContainer) -> Self:
        status = processes.status(container.pid)
        # Each id is listed four times.
        words = {name: dict.fromkeys(status.get(name, "").split()) for name in _CREDENTIALS}
        credentials = {name: " ".join(each) for name, each in words.items()}
        return cls(image_id=container.image_id, credentials=credentials)

    def check_claim(self, saved: "Identity | None") -> None:
        """Raise unless a pod like this one may go on from a checkpoint of that one."""
        fix = "go back to that, or start afresh with the annotation decamp/fresh=true"
        if saved is None or saved.image_id != self.image_id:
            was = saved.image_id if saved else "none"
            message = f"the pod's image is {self.image_id}, and the checkpoint's is {was}; {fix}"
            raise Failed("other_image", message, FailureKind.CHANGED)
        for name, what in _CREDENTIALS.items():
            if (own := self.credentials[name]) != (was := saved.credentials.get(name, "")):
                message = f"the pod has the {what} {own or 'none'}, and the checkpoint has "
                message += f"{was or 'none'}; {fix}"
                raise Failed("other_credentials", message, FailureKind.CHANGED)
