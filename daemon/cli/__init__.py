"""The `regfuse` command. Each command imports its own dependencies, so that the others start quickly."""

import typer

from daemon.cli import case_actions, case_queries, node, offline, training, users

app = typer.Typer(
    description="Register MR, or liver ultrasound, to CT. Not a certified medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (node, offline, case_queries, case_actions, users, training):
    app.add_typer(module.commands)
