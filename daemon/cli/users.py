"""Commands that manage the users of the console and its API."""

from typing import Annotated

import typer

from daemon.cli.environment import get_system_user, load_config_or_exit, open_database
from daemon.cli.options import DEFAULT_CONFIG_PATH, ConfigOption
from daemon.cli.output import print_message, print_table

commands = typer.Typer()
user_commands = typer.Typer(description="Manage the users of the console and its API.", no_args_is_help=True)
commands.add_typer(user_commands, name="user")

UserNameArgument = Annotated[str, typer.Argument(metavar="name", description="The user name.")]


@user_commands.command("password")
def set_password(
    user_name: UserNameArgument,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    use_stdin: Annotated[bool, typer.Option("--stdin", description="Read the password from standard input.")] = False,
) -> None:
    """Add a user, or change a user's password, which ends their sessions."""
    with open_database(load_config_or_exit(config_path), create=True) as database:
        if use_stdin:
            password = typer.get_text_stream("stdin").readline().rstrip("\r\n")
        else:
            password = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
        database.users.set_password(user_name, password, get_system_user())
    print_message(f"{user_name} can log in")


@user_commands.command("token")
def create_token(user_name: UserNameArgument, config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    """Create an API token and print it once. It replaces the user's previous token."""
    with open_database(load_config_or_exit(config_path), create=True) as database:
        print(database.users.create_token(user_name, get_system_user()))


@user_commands.command("remove")
def remove_user(user_name: UserNameArgument, config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    """Remove a user, which revokes their password, token and sessions."""
    with open_database(load_config_or_exit(config_path)) as database:
        database.users.delete_user(user_name, get_system_user())
    print_message(f"{user_name} is removed")


@user_commands.command("list")
def list_users(config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    """List the users, and whether each has a password and a token."""
    with open_database(load_config_or_exit(config_path)) as database:
        users = database.users.list_users()
    rows = [{"name": user.name, "password": user.has_password, "token": user.has_token} for user in users]
    print_table(rows, "name", "password", "token")
