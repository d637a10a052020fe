"""Asking a bench's node for a drill, as the engine would."""

from decamp.events.commands import Drill
from decamp.events.reports import StoreReport
from support.bench import until


def ask_for_drill(node, spec, *images):
    about = {"job": images[0].job, "store": node.info.host.store}
    return node.send(Drill, spec=spec, images=images, serial=next(node.bench.serials), **about)


def report_of(node, spec, *images):
    serial = ask_for_drill(node, spec, *images).serial
    [report] = until(lambda: [each for each in node.said(StoreReport) if each.serial == serial])
    return report


def drill(node, spec, *images):
    """Why each checkpoint did not restore, if it did not."""
    report = report_of(node, spec, *images)
    assert report.failure is None
    return report.damaged
