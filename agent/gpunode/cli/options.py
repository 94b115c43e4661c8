"""What the commands share."""

import typer


def command_group(description: str, *, needs_verb: bool = True) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=needs_verb,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
