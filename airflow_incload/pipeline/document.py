"""Reads a pipeline file's YAML, and remembers the line of each key for error messages."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from airflow_incload.core.errors import ConfigError

KeyPath = tuple[str | int, ...]

MOST_BYTES = 5_000_000
_MOST_VALUES = 500_000
_DEEPEST = 20
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class Document:
    def __init__(self, path: Path, *, allow_unset: bool = False) -> None:
        """With ``allow_unset``, a missing environment variable reads as its own name."""
        self.path = path
        self._allow_unset = allow_unset
        self.unset: dict[KeyPath, list[str]] = {}
        """The missing variables, by where they are used."""
        self._lines: dict[KeyPath, int] = {}
        try:
            if path.stat().st_size > MOST_BYTES:
                raise ConfigError(f"{path}: a pipeline file has at most {MOST_BYTES:,} bytes.")
            root = yaml.compose(path.read_bytes(), _LOADER)
            self.data = None if root is None else self._value(root, ())
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a password
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise ConfigError(
                f"{path}, line {line}: {error.problem}. Check the indentation (spaces, not tabs) and the quotes."
            ) from None
        except yaml.YAMLError:
            raise ConfigError(f"{path} is not UTF-8 text. Save it with that encoding.") from None

    def error(self, place: KeyPath, problem: str) -> ConfigError:
        key = f", {dotted(place)}" if place else ""
        return ConfigError(f"{self.path}, line {self._line_of(place)}{key}: {problem}")

    def _line_of(self, place: KeyPath) -> int:
        """The key's line or, if the file lacks that key, the line of the nearest one that encloses it."""
        while place:
            if place in self._lines:
                return self._lines[place]
            place = place[:-1]
        return 1

    def _value(self, node: yaml.Node, place: KeyPath) -> Any:
        self._lines.setdefault(place, node.start_mark.line + 1)
        if len(self._lines) > _MOST_VALUES or len(place) > _DEEPEST:
            raise self.error(place[:2], "it is nested too deeply, or its aliases repeat too much.")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*place, number)) for number, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        text = re.sub(r"\$\{(\w+)\}", lambda match: self._variable(match[1], place), node.value)
        return text if getattr(node, "style", None) else _plain(text)

    def _mapping(self, node: yaml.MappingNode, place: KeyPath) -> dict[str, Any]:
        own = set()
        for key, _ in node.value:
            self._lines[(*place, str(key.value))] = key.start_mark.line + 1
            if str(key.value) in own:
                raise self.error((*place, key.value), "this key is given twice. Is a '-' missing before it?")
            own.add(str(key.value))
        merged = yaml.MappingNode(node.tag, list(node.value))
        yaml.constructor.SafeConstructor().flatten_mapping(merged)
        return {str(key.value): self._value(value, (*place, str(key.value))) for key, value in merged.value}

    def _variable(self, name: str, place: KeyPath) -> str:
        if name in os.environ:
            return os.environ[name]
        if not self._allow_unset:
            raise self.error(place, f"the environment variable {name} is not set.")
        self.unset.setdefault(place, []).append(name)
        return name


def pipeline_files(path: Path) -> list[Path]:
    """The file itself or, for a folder, the YAML files in it and its subfolders."""
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("*") if file.suffix.lower() in (".yaml", ".yml"))


def dotted(place: KeyPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")


def _plain(text: str) -> Any:
    """Convert a value only if it prints back the same.

    YAML's own rules turn 007 into 7, and a column ``no`` into false.
    """
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"-?\d{1,30}(\.\d+)?", text):
        number = float(text) if "." in text else int(text)
        return number if str(number) == text else text
    return text


def did_you_mean(key: str, valid: Iterable[str]) -> str:
    by_fold = {name.lower(): name for name in valid}
    closest = get_close_matches(key.lower(), by_fold, n=1, cutoff=0.5)
    return f"Did you mean {by_fold[closest[0]]}?" if closest else ""


def nearest(key: str, valid: Collection[str]) -> str:
    return did_you_mean(key, valid) or f"The keys here are {', '.join(valid)}."
