"""Finds the directives in a job script's leading comments, and splits them into words."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gpunode.errors import Invalid

_MAX_DIRECTIVE = 16384

# A prefix that runs into punctuation or a verb is a slip, which must not pass for a comment.
_PREFIX = re.compile(r"(#(?:DW|BB))(?=\W|\Z|_?(?:job|stage|persist|create|destroy))", re.IGNORECASE)
_NEXT_COMPONENT = re.compile(r"#SBATCH\s+(hetjob|packjob)\b", re.IGNORECASE)
_VALUE = r"""(?:[^\s"'\\]|\\.|"[^"]*"|'[^']*')+"""
_SETTING = re.compile(rf"([^\s=]+)(?:\s*(=)(?:(?:\s+(?![\w-]+\s*=|#))?({_VALUE}))?)?(?:\s+|\Z)")
_QUOTING = re.compile(r"""\\(.)|"([^"]*)"|'([^']*)'""")


@dataclass(frozen=True)
class Directive:
    line: int  # where it starts, counted from 1
    component: int
    prefix: str  # as written
    text: str  # what follows the prefix, with its continuation lines


def decode(data: bytes) -> str:
    """A script's body may be in any encoding, so what is not UTF-8 only matters in a directive."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    return data.decode(errors="replace")


def leading_comments(script: str) -> str:
    """All that is above the first command, line for line."""
    return "\n".join(line for _, line in _header(script))


def read(script: str) -> list[Directive]:
    found, component = [], 0
    lines = _header(script)
    for number, line in lines:
        if _NEXT_COMPONENT.match(line):
            component += 1
        elif prefix := _PREFIX.match(line):
            text = _continued(number, line[prefix.end() :], lines)
            found.append(Directive(number, component, prefix[1], text))
    return found


def ignored(script: str) -> list[int]:
    """The lines below the first command that look like directives."""
    lines = list(enumerate(_split(script), start=1))[len(list(_header(script))) :]
    return [number for number, line in lines if _PREFIX.match(line)]


def count_components(script: str) -> int:
    return 1 + sum(bool(_NEXT_COMPONENT.match(line)) for _, line in _header(script))


def words(text: str) -> Iterator[tuple[str, str | None]]:
    """Each `key=value`, and each bare word with None, up to a trailing comment."""
    position = 0
    while position < len(text) and text[position] != "#":
        if (word := _SETTING.match(text, position)) is None:
            raise Invalid(f"cannot read {text[position:]!r:.80}; is a quote left open?")
        value = word[3] or ("" if word[2] else None)
        yield word[1], value and _QUOTING.sub(lambda m: m[1] or m[2] or m[3] or "", value)
        position = word.end()


def at_line(number: int, error: Invalid) -> Invalid:
    return Invalid(f"line {number}: {error.detail}", line=number)


def _split(script: str) -> list[str]:
    return [line.strip() for line in re.split(r"\r\n?|\n", script.removeprefix("\ufeff"))]


def _header(script: str) -> Iterator[tuple[int, str]]:
    is_continued = False
    for number, line in enumerate(_split(script), start=1):
        if line and not line.startswith("#") and not is_continued:
            return
        is_continued = line.endswith("\\") and (is_continued or bool(_PREFIX.match(line)))
        yield number, line


def _continued(number: int, text: str, lines: Iterator[tuple[int, str]]) -> str:
    while text.endswith("\\") and len(text) <= _MAX_DIRECTIVE:
        _, line = next(lines, (0, ""))
        if not line:
            raise at_line(number, Invalid("it ends in a backslash, and nothing continues it"))
        if re.search(r"\s#", _QUOTING.sub("", text)):
            raise at_line(number, Invalid("a comment cannot be continued; remove it, or the \\"))
        prefix = _PREFIX.match(line)
        text = f"{text[:-1]} {line[prefix.end() :] if prefix else line.removeprefix('#')}"
    if len(text) > _MAX_DIRECTIVE:
        raise at_line(number, Invalid(f"a directive has at most {_MAX_DIRECTIVE} characters"))
    return text.strip()
