"""The `kiln` command. `app` lists the subcommands, and each of them has a module of its name."""

from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    # The benchmarks time cold starts with this package's modules, and must not pay for Typer.
    from tensorkiln.cli.app import run_command

    run_command(arguments)
