"""Turns a job script's `#DW` and `#BB` directives into what the job needs. All pure."""

import re
from typing import Any

from gpunode import strict
from gpunode.buffers import needs, places
from gpunode.buffers.models import MAX_COPIES, MAX_PERSISTENT, Copy, Needs, NewPersistent
from gpunode.buffers.script import Directive, at_line, count_components, read, words
from gpunode.errors import Invalid
from gpunode.units import MAX_SIZE, format_size, parse_size

# Each directive's required keys, and then its optional ones.
_KEYS = {
    "jobdw": (["capacity"], ["pool", "type", "access_mode"]),
    "stage_in": (["source"], ["destination", "type"]),
    "stage_out": (["source"], ["destination", "type"]),
    "persistentdw": (["name"], []),
    "create_persistent": (["name", "capacity"], ["pool", "type", "access", "access_mode"]),
    "destroy_persistent": (["name"], ["hurry"]),
}
_SYNONYMS = {"size": "capacity", "src": "source", "dst": "destination", "dest": "destination"}
_ACCESS_MODES = ["striped", "private", "ldbalance"]  # all alike, on one node's own disk


def parse(script: str, component: int = 0) -> Needs:
    """Checks the syntax alone: whether a node can serve it is for that node to say."""
    if component >= (count := count_components(script)):
        raise Invalid(f"the script has no component {component}; it has 0 to {count - 1}")
    fields: dict[str, Any] = {}
    copies: list[tuple[Directive, Copy, places.Direction]] = []
    for directive in read(script):
        if directive.component == component:
            try:
                if staged := _take(directive.text, fields):
                    copies.append((directive, *staged))
            except Invalid as error:
                raise at_line(directive.line, error) from None
    found = Needs(**fields)
    for directive, copy, direction in copies:  # a buffer may be declared below its first use
        try:
            needs.require_declared(copy, direction, found)
        except Invalid as error:
            raise at_line(directive.line, error) from None
    return found


def _take(text: str, fields: dict[str, Any]) -> tuple[Copy, places.Direction] | None:
    verb, settings = _settings(text)
    if verb in ("stage_in", "stage_out"):
        direction: places.Direction = "in" if verb == "stage_in" else "out"
        _append(fields, verb, copy := _copy(settings, direction), MAX_COPIES)
        return copy, direction
    if verb == "jobdw":
        if "size" in fields:
            raise Invalid("a job has one jobdw; give it the whole capacity")
        fields.update(_space(settings))
        return None
    name = needs.require_name(settings["name"])
    if verb == "create_persistent":
        _append(fields, verb, NewPersistent(name=name, **_space(settings)), MAX_PERSISTENT)
    else:
        _append(fields, "persistent" if verb == "persistentdw" else verb, name, MAX_PERSISTENT)
    needs.require_distinct(Needs(**fields))
    return None


def _settings(text: str) -> tuple[str, dict[str, str]]:
    if "\ufffd" in text:
        raise Invalid("it is not UTF-8; save the script as UTF-8")
    (verb, value), *rest = list(words(text)) or [("", None)]
    if (verb := verb.lower()) not in _KEYS or value is not None:
        raise Invalid(f"unknown directive {verb!r:.60}; {strict.suggest(verb, _KEYS)}")
    required, optional = _KEYS[verb]
    settings: dict[str, str] = {}
    for word, value in rest:
        key, last = word.lower(), next(reversed(settings), None)
        if value is None and last == "capacity" and re.fullmatch(r"[kmgtp]?i?b?", key):
            settings[last] += word  # a size with a space before its unit
        elif value is None and last in ("source", "destination") and key not in optional:
            raise Invalid(f'unexpected {word!r:.60}; put a path with spaces in plain "quotes"')
        elif key not in (*required, *optional):
            hint = strict.suggest(_SYNONYMS.get(key, key), [*required, *optional])
            raise Invalid(f"{verb} has no key {word!r:.60}; {hint}")
        elif key in settings:
            raise Invalid(f"{key} is given twice")
        elif not value and key != "hurry":
            raise Invalid(f"{key} needs a value, as in {key}=...")
        else:
            settings[key] = value or ""
    if missing := [key for key in required if key not in settings]:
        raise Invalid(f"{verb} needs {missing[0]}=...")
    return verb, settings


def _space(settings: dict[str, str]) -> dict[str, Any]:
    _choice("type", settings.get("type", "scratch"), ["scratch"])
    for key in ("access", "access_mode"):
        for mode in settings.get(key, "striped").split(","):
            _choice(key, mode, _ACCESS_MODES)
    if not 0 < (size := parse_size(settings["capacity"])) <= MAX_SIZE:
        raise Invalid(f"capacity must be above 0 and at most {format_size(MAX_SIZE)}")
    pool = settings.get("pool")
    return {"size": size, "pool": pool and strict.require_id(pool, "pool name")}


def _copy(settings: dict[str, str], direction: places.Direction) -> Copy:
    kind: Any = settings.get("type")
    kind = kind and _choice("type", kind, ["file", "directory", "list"])
    written = Copy(source=settings["source"], destination=settings.get("destination"), type=kind)
    inner = written.destination if direction == "in" else written.source
    if kind != "list" and inner and not inner.startswith("$"):
        key = "destination" if direction == "in" else "source"
        raise Invalid(f"{key} {inner!r:.200} is not in the buffer; write ${places.JOB}/...")
    for path in (written.source, written.destination or ""):
        is_inner = path.upper().startswith(("$DW_", "${DW_"))
        if variable := re.search(r"\$\{?\w+\}?|\$\(|\*", path[is_inner:]):
            raise Invalid(
                f"no shell reads a directive, so {variable[0]:.60} is not expanded; write it out"
            )
    return places.normalise(written, direction)


def _choice(key: str, value: str, choices: list[str]) -> str:
    if value.lower() not in choices:
        raise Invalid(f"{key}={value:.60} is not supported; {strict.suggest(value, choices)}")
    return value.lower()


def _append(fields: dict[str, Any], name: str, item: object, most: int) -> None:
    items = fields.setdefault(name, [])
    if len(items) >= most:
        raise Invalid(f"a job has at most {most} of these")
    items.append(item)
