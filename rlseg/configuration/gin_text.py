"""Parses and formats gin text, and converts gin's errors to UserError."""

import contextlib
import io
import re
import threading
import tokenize
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

import gin
from gin import config_parser

from rlseg.utils.errors import UserError, check_argument

_WARNING_FILTERS_LOCK = threading.RLock()  # `catch_warnings` is not thread-safe
_PATH_HINT = (
    "Gin reads a backslash as an escape: write paths with /, or use --data_dir and --weights."
)
# String literals are preserved, because a directory name may contain a no-break space.
_NO_BREAK_SPACE = re.compile(r"""(#.*|'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")|\xa0""")


def bind_config(text: str, origin: str, skip_unknown: bool = False) -> dict[str, str]:
    """Binds the gin `text`, and returns its settings. `origin` names it in error messages."""
    source = io.StringIO(_NO_BREAK_SPACE.sub(lambda match: match[1] or " ", text) + "\n")
    source.name = origin
    with _translate_gin_errors(origin):
        gin.parse_config(source, skip_unknown)
        return parse_settings(source.getvalue())


def read_settings(text: str, origin: Path) -> dict[str, str]:
    """Returns a stored configuration's settings without binding them."""
    with _translate_gin_errors(str(origin)):
        return parse_settings(text)


def check_no_escapes(name: str, value: str) -> None:
    """Rejects a Windows path whose backslashes gin has parsed as control characters."""
    codes = re.findall(r"(?<!\\)(?:\\\\)*\\([tnr]|x..)", value)
    characters = (chr(int(code[1:], 16)) if code[0] == "x" else "\t" for code in codes)
    check_argument(
        all(unicodedata.category(character) != "Cc" for character in characters),
        f"{name} = {value} contains a control character. {_PATH_HINT}",
    )


def format_settings(settings: dict[str, str]) -> str:
    """Returns gin text for `settings`. It is the inverse of `parse_settings`."""
    return "".join(f"{name} = {value}\n" for name, value in settings.items())


def parse_settings(text: str) -> dict[str, str]:
    """Returns the gin text of each value in `text`, by macro or parameter name."""
    settings = {}
    for statement in config_parser.ConfigParser(text, _TextParserDelegate()):
        if isinstance(statement, config_parser.BindingStatement):
            scope, selector, argument, value, _ = statement
            name = "/".join(filter(None, (scope, ".".join(filter(None, (selector, argument))))))
            settings[name] = repr(value)
    return settings


def list_imports(text: str, origin: Path) -> list[str]:
    """Returns the modules that a stored configuration imports."""
    with _translate_gin_errors(str(origin)):
        statements = list(config_parser.ConfigParser(text, _TextParserDelegate()))
    modules = [s.module for s in statements if isinstance(s, config_parser.ImportStatement)]
    return [module for module in modules if not module.startswith("__gin__")]


def find_macros(value: str) -> list[str]:
    """Returns the names of the macros that the gin text `value` refers to."""
    return re.findall(r"%([\w./]+)", _NO_BREAK_SPACE.sub("", value))


@contextlib.contextmanager
def _translate_gin_errors(origin: str) -> Iterator[None]:
    try:
        with _WARNING_FILTERS_LOCK, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except SyntaxError as error:
        line = (error.text or "").strip()
        hint = _PATH_HINT if "\\" in line else "Write NAME = value, with text in straight quotes."
        raise UserError(f"{origin}, line {error.lineno}: cannot read {line!r}. {hint}") from None
    except tokenize.TokenError:
        raise UserError(f"{origin}: a bracket or a quote is never closed.") from None
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"{origin}: {error}") from None


class _Verbatim(str):
    __repr__ = str.__str__


class _TextParserDelegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> str:
        suffix = "()" if evaluate else ""
        return _Verbatim(f"@{scoped_configurable_name}{suffix}")

    def macro(self, macro_name: str) -> str:
        return _Verbatim(f"%{macro_name}")
