"""Formats shell commands for the user to copy."""

import re
import shlex
import sys


def format_command(module: str, *arguments: object) -> str:
    """Returns the command line that runs `rlseg.<module>` with `arguments`."""
    return " ".join([f"python -m rlseg.{module}", *map(quote_argument, arguments)])


def quote_argument(argument: object) -> str:
    """Quotes `argument` as a literal for a POSIX shell, or for PowerShell on Windows."""
    text = str(argument)
    if sys.platform != "win32":
        return shlex.quote(text)
    is_safe = re.fullmatch(r"[\w+=:./\\-]+", text)
    return text if is_safe else "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"
