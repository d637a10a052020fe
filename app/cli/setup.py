"""`decamp setup`."""

from decamp import debian, programs
from decamp.cli import output
from decamp.cli.command import command
from decamp.cli.options import json_option
from decamp.cli.output import Toned
from decamp.errors import DecampError
from decamp.folders import tools_folder
from decamp.programs import CRIU, NATS_SERVER, Found


@command()
@json_option
def setup(as_json: bool) -> None:
    """Obtain a missing or outdated nats-server or CRIU.

    They come from Debian's signed packages, by the mirror that apt uses, and are unpacked in
    ~/.local/share/decamp/tools. It needs no root, and changes nothing else.

    \b
    Example:
      decamp setup
    """
    ready = _ready()
    obstacle = "they do not start on this machine"
    if missing := [each.name for each in (NATS_SERVER, CRIU) if each.name not in ready]:
        output.remark(f"Fetching {' and '.join(missing)} from Debian's {debian.SUITE} suite...")
        try:
            debian.obtain(missing, tools_folder())
        except (DecampError, OSError) as error:
            obstacle = str(error)
        ready = _ready()
    lacking = [each for each in (NATS_SERVER, CRIU) if each.name not in ready]
    if as_json:
        found = {name: {"version": it.version, "path": it.path} for name, it in ready.items()}
        output.say_json({"v": 1, "ok": not lacking, "programs": found})
    else:
        for name, it in ready.items():
            output.say(f"{name} {it.version}", Toned(f" at {it.path}", "faint"))
    if lacking:
        advice = [f"Install {each.wanted} on your PATH: {each.homepage}" for each in lacking]
        if lacking == [CRIU]:
            advice.append("Until then, only jobs that save themselves can be moved.")
        raise DecampError("\n".join([f"cannot use Debian's packages: {obstacle}", *advice]))


def _ready() -> dict[str, Found]:
    found = (programs.find(program) for program in (NATS_SERVER, CRIU))
    return {each.program.name: each for each in found if each and each.current}
