"""A config file as data, with errors that name the line."""

import math
import re
import reprlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hjson
import yaml

from gradoracle.cases.files import read_text
from gradoracle.errors import BadInput

_MOST_CHARACTERS = 2**20
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Document:
    """Settings are named by their dotted path, such as `fp16.loss_scale`."""

    path: Path
    text: str
    data: dict[Any, Any]

    def error(self, setting: str, problem: str) -> BadInput:
        position, place = 0, ""
        for key in setting.split("."):
            if found := _key_pattern(key).search(self.text, position):
                position = found.end()
                place = f"line {_line_at(self.text, position)}: "
        return BadInput(f"{self.path}: {place}{setting} {problem}")

    def wrong(self, setting: str, value: object, wanted: str) -> BadInput:
        return self.error(setting, f"must be {wanted}, not {reprlib.repr(value)}")

    def section(self, setting: str, value: object) -> dict[str, Any]:
        if value is not None and not isinstance(value, dict):
            raise self.wrong(setting, value, "a section of settings")
        return {str(key): each for key, each in (value or {}).items()}

    def flag(self, setting: str, value: object) -> bool:
        if isinstance(value, str) and value.lower() in _WORDS:
            return _WORDS[value.lower()]
        if value in (0, 1):
            return bool(value)
        raise self.wrong(setting, value, "true or false")

    def number(self, setting: str, value: object) -> float:
        # YAML 1.1 reads 5e8 as text.
        if isinstance(value, int | float | str) and not isinstance(value, bool):
            with suppress(ValueError, OverflowError):
                if 0 <= float(value) < math.inf:
                    return float(value)
        raise self.wrong(setting, value, "a finite number, 0 or more")

    def whole(self, setting: str, value: object, least: int = 0) -> int:
        number = self.number(setting, value)
        if number < least or not number.is_integer():
            raise self.wrong(setting, value, f"a whole number, {least} or more")
        return value if isinstance(value, int) else int(number)

    def choice(self, setting: str, value: object, valid: tuple[str, ...]) -> str:
        if isinstance(value, str) and value.lower() in valid:
            return value.lower()
        raise self.wrong(setting, value, f"one of {', '.join(valid)}")


def read_document(path: Path) -> Document:
    text = read_text(path)
    if len(text) > _MOST_CHARACTERS:
        raise BadInput(f"{path}: over {_MOST_CHARACTERS >> 20} MiB, so it is not a config")
    suffix = path.suffix.lower()
    braced = re.search(r"^[ \t]*\{", text, re.MULTILINE)
    is_yaml = suffix in (".yaml", ".yml") or not (suffix in (".json", ".hjson") or braced)
    try:
        data = _parse_yaml(path, text) if is_yaml else _parse_hjson(path, text)
    except RecursionError as error:
        raise BadInput(f"{path}: its sections are nested too deeply") from error
    if not isinstance(data, dict) or not data:
        raise BadInput(f"{path}: line 1: the file holds no section of settings")
    return Document(path, text, data)


def _parse_hjson(path: Path, text: str) -> object:
    """As DeepSpeed does, which allows comments and trailing commas but no repeated key."""

    def section(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, uses in Counter(key for key, _ in pairs).items():
            if uses > 1:
                lines = {_line_at(text, found.end()) for found in _key_pattern(key).finditer(text)}
                place = f"line {' or '.join(map(str, sorted(lines)))}: " if lines else ""
                raise BadInput(f"{path}: {place}{key} is repeated, which DeepSpeed refuses")
        return dict(pairs)

    try:
        return hjson.loads(text, object_pairs_hook=section)
    except hjson.HjsonDecodeError as error:
        place = f"line {_line_at(text, error.pos)}"
        raise BadInput(f"{path}: {place}: not valid JSON: {error.msg}") from error
    except IndexError as error:
        place = f"line {_line_at(text, len(text.rstrip()))}"
        raise BadInput(f"{path}: {place}: the file ends too early") from error
    except (ValueError, OverflowError) as error:
        raise BadInput(f"{path}: a number is out of range: {error}") from error


def _parse_yaml(path: Path, text: str) -> object:
    try:
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f"line {mark.line + 1}: " if mark else ""
        raise BadInput(f"{path}: {place}not valid YAML: {error.problem}") from error
    except yaml.reader.ReaderError as error:
        place = f"line {_line_at(text, error.position)}"
        raise BadInput(f"{path}: {place}: not valid YAML: {error.reason}") from error
    except (ValueError, KeyError, AttributeError) as error:
        raise BadInput(f"{path}: not valid YAML: a value does not fit its type: {error}") from error


def _key_pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(key)}[\"']?[ \t]*:")


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
