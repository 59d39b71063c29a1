"""Binds Python's default arguments in gin, so that a stored run does not depend on them."""

import contextlib
import dataclasses
import inspect
import re
import typing
from collections.abc import Iterator
from typing import Any

import gin
import msgspec

from rlseg.configuration import gin_text
from rlseg.utils.errors import UserError


def get_python_defaults() -> dict[str, str]:
    """Returns gin text for the defaults of rlseg's configurables, and of external ones in use."""
    defaults = {}
    for name, configurable, parameter in _iterate_parameters():
        default = parameter.default
        wrapped = configurable.wrapped
        fields = dataclasses.fields(wrapped) if dataclasses.is_dataclass(wrapped) else ()
        factories = {field.name: field.default_factory for field in fields}
        if factory := _get_configurable_name(factories.get(parameter.name)):
            defaults[name] = f"@{factory}()"
        elif reference := _get_configurable_name(default):
            defaults[name] = f"@{reference}"
        elif gin.config._is_literally_representable(default):
            defaults[name] = repr(default)
    return defaults


def bind_defaults(stored: dict[str, str]) -> None:
    """Binds `stored`, and then Python's default for each setting that is still unbound."""
    bound = gin_text.parse_settings(gin.config_str())
    unbound = {name: value for name, value in get_python_defaults().items() if name not in bound}
    gin_text.bind_config(gin_text.format_settings(unbound | stored), "the run's stored settings")


@contextlib.contextmanager
def report_setting_type_errors() -> Iterator[None]:
    """Converts an exception to a UserError if a setting has the wrong type, and else re-raises it."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, IndexError):
        _check_setting_types()
        raise


def _check_setting_types() -> None:
    for name, configurable, parameter in _iterate_parameters():
        try:
            value = gin.query_parameter(name)
            if isinstance(value, gin.config.ConfigurableReference) and repr(value)[0] == "%":
                name = repr(value)[1:]
                value = gin.query_parameter(repr(value))
        except ValueError:  # it is not bound
            continue
        annotation = parameter.annotation
        if configurable.module.startswith("rlseg") and not _matches_annotation(value, annotation):
            type_name = re.sub(r"\b(\w+\.)+", "", inspect.formatannotation(annotation))
            hint = (
                " A reference to a configurable starts with @." if "Callable" in type_name else ""
            )
            raise UserError(f"{name} must be {type_name}, not {value!r}.{hint}") from None


def _matches_annotation(value: Any, annotation: Any) -> bool:
    if "@" in repr(value) and not isinstance(value, str):
        is_class = getattr(value, "evaluate", True) is False
        return not is_class or "Callable" in str(annotation)
    if "Callable" in str(annotation):
        return value is None and type(None) in typing.get_args(annotation)
    try:
        msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        return "%" in repr(value)  # a macro inside a list is not looked up
    except TypeError:  # a type that msgspec cannot check
        pass
    return True


def _iterate_parameters() -> Iterator[tuple[str, Any, inspect.Parameter]]:
    # Gin has no public list of its configurables, and setup.py pins its version.
    registry = gin.config._REGISTRY
    text = gin.config_str()
    for selector, configurable in list(registry.items()):
        name = registry.minimal_selector(selector)
        is_used = re.search(rf"[@/\n]{re.escape(name)}\b", text)
        if selector.startswith("gin.") or not (selector.startswith("rlseg.") or is_used):
            continue
        wrapped = configurable.wrapped
        function = wrapped.__init__ if inspect.isclass(wrapped) else wrapped
        for parameter in inspect.signature(function).parameters.values():
            is_allowed = not configurable.allowlist or parameter.name in configurable.allowlist
            if is_allowed and parameter.name not in (configurable.denylist or ()):
                yield f"{name}.{parameter.name}", configurable, parameter


def _get_configurable_name(value: Any) -> str | None:
    registry = gin.config._REGISTRY
    selectors = (
        selector
        for selector, entry in registry.items()
        if value is entry.wrapper or value is entry.wrapped
    )
    return next(map(registry.minimal_selector, selectors), None)
