"""`python -m decamp.simulator.faults`: try many seeds, or replay one."""

from collections import Counter

import click

from decamp.simulator.faults import run_seed
from decamp.simulator.faults.exemptions import Exemption

_COMMAND = "python -m decamp.simulator.faults"


@click.command()
@click.option("--seeds", type=click.IntRange(1), default=100, help="How many to try.")
@click.option("--first", type=click.IntRange(0), default=0, help="The seed to begin with.")
@click.option("--verbose", is_flag=True, help="Tell each seed's history, with every message.")
@click.option("--keep-going", is_flag=True, help="Name every seed that fails, without its history.")
def main(seeds: int, first: int, verbose: bool, keep_going: bool) -> None:
    """Check decamp's promises in random fleets under random faults."""
    tally: Counter[str] = Counter()
    exemptions: Counter[Exemption] = Counter()
    failed = 0
    for seed in range(first, first + seeds):
        result = run_seed(seed, verbose=verbose)
        tally += result.tally
        exemptions += result.exemptions
        if verbose or (result.broken and not keep_going):
            click.echo("\n".join(result.history))
        if result.broken:
            failed += 1
            click.echo(f"seed {seed} failed: {result.broken}")
            if not keep_going:
                click.echo(f"To replay it: {_COMMAND} --first {seed} --seeds 1 --verbose")
                raise SystemExit(1)
    click.echo(", ".join(f"{count} {what}" for what, count in sorted(tally.items())))
    click.echo("Exemptions, by the number of jobs that needed them:")
    for exemption in Exemption:
        click.echo(f"{exemptions[exemption]:7}  {exemption}")
    click.echo(f"{seeds - failed} of {seeds} seeds passed, from seed {first}")
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main(prog_name=_COMMAND)
