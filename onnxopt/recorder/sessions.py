"""Wrapping the methods through which a program runs its sessions."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .feeds import Pointer, arrays_of
from .identity import fingerprint
from .settings import Settings
from .store import Store

Arguments = Mapping[str, Any]


class _Model(NamedTuple):
    path: Path | None
    fingerprint: str
    threads: int | None
    # By input name, as the runtime spells them.
    types: dict[str, str]


class Recorder:
    """Records the sessions of ONNX Runtime's Python module. Whatever goes wrong here is only logged."""

    def __init__(self, settings: Settings, module: ModuleType) -> None:
        self._settings = settings
        self._models: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()
        self._bound: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._problems: set[str] = set()
        self._is_on = True
        self._undo = contextlib.ExitStack()
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)
        atexit.register(self._save)

        self._on_run(module.Session, "run", lambda given: given["input_feed"])
        self._on_run(module.Session, "run_async", lambda given: given["input_feed"])
        self._on_run(module.Session, "run_with_ort_values", lambda given: given["input_dict_ort_values"])
        self._on_run(module.Session, "run_with_iobinding", self._bound_feed)
        # By its first run, the model's file may be gone, or the working folder another.
        self._after(module.InferenceSession, "__init__", lambda given: self._model(given["self"]))
        self._on_bind(module.IOBinding, "bind_cpu_input", lambda given: given["arr_on_cpu"])
        self._on_bind(module.IOBinding, "bind_ortvalue_input", lambda given: given["ortvalue"])
        self._on_bind(
            module.IOBinding,
            "bind_input",
            lambda given: Pointer(given["device_type"], tuple(given["shape"]), given["buffer_ptr"]),
        )
        self._after(module.IOBinding, "clear_binding_inputs", lambda given: self._bound.pop(given["self"], 0))

    def stop(self) -> None:
        self._is_on = False
        self._undo.close()
        self._save()

    def _start_afresh(self) -> None:
        """A forked child must neither count its parent's runs again, nor wait for its parent's threads."""
        self._lock = threading.RLock()
        self._stores: dict[str, Store] = {}

    def _save(self) -> None:
        with self._lock:
            for store in self._stores.values():
                with self._harmless(str(store.folder)):
                    store.save()

    @contextlib.contextmanager
    def _harmless(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (problem := f"{subject}: {error or type(error).__name__}") not in self._problems:
                self._problems.add(problem)
                self._settings.tell("problem", problem)

    def _wrap(self, owner: type, name: str, before: Callable[[Arguments], Callable[[], object]]) -> None:
        """`before` sees each call's arguments, and returns what is to be done if the call succeeds."""
        if (method := vars(owner).get(name)) is None:
            return
        parameters = list(inspect.signature(method).parameters)

        @functools.wraps(method)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            given, after = {**dict(zip(parameters, arguments)), **keywords}, None
            subject = str(getattr(given.get("self"), "_model_path", None) or "A model")
            if self._is_on:
                with self._harmless(subject):
                    after = before(given)
            result = method(*arguments, **keywords)
            if after is not None:
                with self._harmless(subject):
                    after()
            return result

        setattr(owner, name, wrapped)
        self._undo.callback(setattr, owner, name, method)

    def _after(self, owner: type, name: str, action: Callable[[Arguments], object]) -> None:
        self._wrap(owner, name, lambda given: functools.partial(action, given))

    def _on_bind(self, owner: type, name: str, data_of: Callable[[Arguments], Any]) -> None:
        def note(given: Arguments) -> None:
            self._bound.setdefault(given["self"], {})[given["name"]] = data_of(given)

        self._after(owner, name, note)

    def _bound_feed(self, given: Arguments) -> Mapping[str, Any]:
        feed = self._bound.get(given["iobinding"], {})
        for wanted in given["self"].get_inputs():
            if wanted.name not in feed and not wanted.type.startswith("optional"):
                raise LookupError(f"its input {wanted.name!r} was bound before the recording began")
        return feed

    def _on_run(self, owner: type, name: str, feed_of: Callable[[Arguments], Mapping[str, Any]]) -> None:
        def before(given: Arguments) -> Callable[[], None]:
            model = self._model(given["self"])
            arrays = arrays_of(feed_of(given), model.types)
            with self._lock:
                store = self._store(model)
                keep = store.wants(arrays)
            if keep:  # A run may write its outputs over its inputs.
                arrays = {name: array.copy() for name, array in arrays.items()}

            def after() -> None:
                with self._lock:
                    store.add(arrays, keep=keep)

            return after

        self._wrap(owner, name, before)

    def _model(self, session: Any) -> _Model:
        if session not in self._models:
            # The runtime has no public way to ask a session for its model.
            path = Path(session._model_path).absolute() if session._model_path else None
            inputs = (*session.get_inputs(), *session.get_overridable_initializers())
            self._models[session] = _Model(
                path,
                fingerprint(path or session._model_bytes),
                session.get_session_options().intra_op_num_threads or None,
                {each.name: each.type for each in inputs},
            )
        return self._models[session]

    def _store(self, model: _Model) -> Store:
        if model.fingerprint not in self._stores:
            store = Store(self._settings, model.path, model.fingerprint, model.threads)
            self._stores[model.fingerprint] = store
            self._settings.tell("model", str(store.folder))
        return self._stores[model.fingerprint]
