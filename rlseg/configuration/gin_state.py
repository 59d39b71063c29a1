"""Thread-local gin bindings, so that loading a run does not affect any other thread.

Gin keeps its state in module globals. Importing this module replaces them with proxies, which
forward to the calling thread's `GinState`, or to gin's original objects if it has none.
Gin has no public interface for this, so setup.py pins its version.
"""

import contextlib
import threading
from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any

from gin import config as gin_config

GinState = dict[str, Any]  # gin's containers, by the name of their module global

_BINDING_CONTAINERS = ("_CONFIG", "_OPERATIVE_CONFIG", "_SINGLETONS", "_IMPORTS")
_GLOBAL_STATE: GinState = {
    name: getattr(gin_config, name) for name in (*_BINDING_CONTAINERS, "_PARSE_CONTEXTS")
}
_GLOBAL_STATE_LOCK = threading.RLock()
_current_state: ContextVar[GinState] = ContextVar("gin_state", default=_GLOBAL_STATE)
_is_global_state_locked = gin_config.config_is_locked


def get_gin_state() -> GinState:
    """Returns the state that gin uses in the calling thread."""
    return _current_state.get()


@contextlib.contextmanager
def use_gin_state(state: GinState) -> Iterator[None]:
    """Makes gin use `state` in the calling thread."""
    token = _current_state.set(state)
    try:
        yield
    finally:
        _current_state.reset(token)


def isolate_bindings() -> contextlib.AbstractContextManager[None]:
    """Switches the calling thread to empty, thread-local bindings. It never blocks."""
    containers = {name: type(_GLOBAL_STATE[name])() for name in _BINDING_CONTAINERS}
    return use_gin_state(containers | {"_PARSE_CONTEXTS": [gin_config.ParseContext()]})


@contextlib.contextmanager
def acquire_global_bindings() -> Iterator[None]:
    """Clears the process-wide bindings for the caller's exclusive use, and restores them on exit.

    Training needs them, because TensorFlow traces each replica in a thread of its own.
    """
    with _GLOBAL_STATE_LOCK, use_gin_state(_GLOBAL_STATE):
        saved = {name: _GLOBAL_STATE[name].copy() for name in _BINDING_CONTAINERS}
        was_locked = _is_global_state_locked()
        clear_bindings()
        try:
            yield
        finally:
            clear_bindings()
            for name, contents in saved.items():
                _GLOBAL_STATE[name].update(contents)
            gin_config._set_config_is_locked(was_locked)


def clear_bindings() -> None:
    """Like `gin.clear_config`, but does not rebuild the constants, which all threads share."""
    state = get_gin_state()
    for name in _BINDING_CONTAINERS:
        state[name].clear()
    if state is _GLOBAL_STATE:
        gin_config._set_config_is_locked(False)


def _is_current_state_locked() -> bool:
    return get_gin_state() is _GLOBAL_STATE and _is_global_state_locked()


class _ContainerProxy:
    """Forwards to the container `name` of the calling thread's state."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(get_gin_state()[self._name], attribute)


def _define_forwarded_method(name: str) -> None:
    setattr(_ContainerProxy, name, lambda self, *args: self.__getattr__(name)(*args))


class _MappingProxy(_ContainerProxy):
    """A proxy that passes gin's `isinstance` checks for mappings."""


# Special methods are looked up on the type, which bypasses `__getattr__`.
for _method in ("getitem", "setitem", "delitem", "contains", "iter", "len"):
    _define_forwarded_method(f"__{_method}__")
MutableMapping.register(_MappingProxy)
for _name, _container in _GLOBAL_STATE.items():
    _proxy_type = _MappingProxy if isinstance(_container, dict) else _ContainerProxy
    setattr(gin_config, _name, _proxy_type(_name))
gin_config.config_is_locked = _is_current_state_locked
