"""`decamp completion`."""

import click
from click.shell_completion import get_completion_class

from decamp.cli.command import command


@command()
@click.argument("shell", type=click.Choice(("bash", "zsh", "fish")))
def completion(shell: str) -> None:
    """Print the script that completes commands, options, jobs and nodes in a shell.

    \b
    Examples:
      decamp completion bash > ~/.local/share/bash-completion/completions/decamp
      decamp completion zsh > ~/.zfunc/_decamp
      decamp completion fish > ~/.config/fish/completions/decamp.fish
    """
    root = click.get_current_context().find_root().command
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(root, {}, "decamp", "_DECAMP_COMPLETE").source())
