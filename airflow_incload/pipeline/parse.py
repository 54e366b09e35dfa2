"""Validates a pipeline file against its model, and explains each mistake in the file's own terms."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast, get_args

from pydantic import AliasChoices, BaseModel, ValidationError
from pydantic.fields import FieldInfo

from airflow_incload.core.cursor import parse_duration, parse_zone
from airflow_incload.core.errors import ConfigError
from airflow_incload.pipeline.document import Document, KeyPath, nearest
from airflow_incload.pipeline.model import Block, PipelineFile, TableBlock

_NAME_RULE = "use up to 200 letters, digits, '_', '.' and '-'."


def parse(document: Document) -> PipelineFile:
    return parse_data(document.data, document.error)


def parse_data(data: Any, error: Callable[[KeyPath, str], ConfigError]) -> PipelineFile:
    """``error`` builds the exception for a problem at a given key."""
    try:
        file = PipelineFile.model_validate(data)
    except ValidationError as invalid:
        # Unknown keys come first, since a misspelt key also causes a "missing" error and explains it.
        problems = sorted(invalid.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        messages = [str(error(problem["loc"], _message(problem))) for problem in problems[:5]]
        raise ConfigError("\n".join(messages)) from None
    for key, check in (("timezone", parse_zone), ("retry_delay", parse_duration), ("timeout", parse_duration)):
        try:
            if (value := getattr(file, key)) is not None:
                check(value, "it")
        except ConfigError as problem:
            raise error((key,), str(problem)) from None
    return file


def _message(problem: Any) -> str:
    *block, key = problem["loc"] or [""]
    match problem["type"]:
        case "extra_forbidden":
            return _about_extra_key(tuple(block), key)
        case "missing":
            return "this key is missing."
        case "model_type" | "dict_type":
            return "expected keys with values, indented beneath it."
        case "string_pattern_mismatch":
            return _NAME_RULE if key == "name" else "expected a path such as package.module.function."
        case "string_too_long":
            return _NAME_RULE
        case "list_type":
            return "expected a list, with a '-' before each item."
    return f"{problem['msg'][0].lower()}{problem['msg'][1:]}."


def _about_extra_key(block: KeyPath, key: str | int) -> str:
    valid = keys_of(_model_at(block))
    if key in valid:
        return "this key is already given under another name. Keep one of the two."
    if key in keys_of(TableBlock):
        if block == ("defaults",):
            return "this key names one table, so it cannot be a default."
        return "this key belongs to a table. Check its indentation."
    if key in keys_of(PipelineFile):
        return "this key belongs to the top level. Check its indentation."
    return f"unknown key. {nearest(str(key), valid)}"


def _spellings(name: str, field: FieldInfo) -> list[str]:
    alias = field.validation_alias
    return [str(choice) for choice in alias.choices] if isinstance(alias, AliasChoices) else [field.alias or name]


def keys_of(model: type[BaseModel]) -> list[str]:
    return [key for name, field in model.model_fields.items() for key in _spellings(name, field)]


def _model_at(place: KeyPath) -> type[BaseModel]:
    model: type[BaseModel] = PipelineFile
    for step in place:
        if field := model.model_fields.get(str(step)):
            kinds = [field.annotation, *get_args(field.annotation)]
            kinds += [inner for kind in kinds[1:] for inner in get_args(kind)]
            model = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), model)
    return model


def _models(base: type[BaseModel]) -> list[type[BaseModel]]:
    return [model for child in base.__subclasses__() for model in (child, *_models(child))]


def descriptions(model: type[BaseModel]) -> dict[str, str]:
    """The docstring of each key. pydantic can collect them, but it would do so at the start of every run."""
    docstrings = {}
    for cls in reversed(model.__mro__):
        if not issubclass(cls, Block):
            continue
        [definition] = ast.parse(inspect.getsource(cls)).body
        for field, after in pairwise(cast("ast.ClassDef", definition).body):
            match field, after:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings


def json_schema() -> dict[str, Any]:
    """The JSON Schema for editors. It lists every alias of a key, and each choice in capitals too."""
    schema = PipelineFile.model_json_schema()
    models = {model.__name__: model for model in _models(Block)}
    for name, block in [(PipelineFile.__name__, schema), *schema["$defs"].items()]:
        _add_descriptions_and_aliases(block, models[name])
        for key in block["properties"].values():
            _allow_capitals_and_numbers(key)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _add_descriptions_and_aliases(block: dict[str, Any], model: type[BaseModel]) -> None:
    keys = block["properties"]
    described = descriptions(model)
    for name, field in model.model_fields.items():
        first, *aliases = _spellings(name, field)
        if name in described:
            keys[first] = dict(sorted({**keys[first], "description": described[name]}.items()))
        for alias in aliases:
            keys[alias] = dict(keys[first])
        if aliases and first in block.get("required", ()):
            block["required"].remove(first)


def _allow_capitals_and_numbers(key: dict[str, Any]) -> None:
    for form in key.get("anyOf", [key]):
        if "enum" in form:
            form["enum"] = list(dict.fromkeys([*form["enum"], *map(str.upper, form["enum"])]))
        elif form.get("type") == "string":
            form["type"] = ["string", "number"]
