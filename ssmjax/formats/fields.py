"""From a record to its text, by `data.field`: one field, several, or a template."""

import re
from typing import Any

from ssmjax.errors import UserError
from ssmjax.formats.cells import as_written, field_names
from ssmjax.formats.conversations import TURN_LISTS, conversation, transcript
from ssmjax.settings.schema import DataSettings

_SLOT = re.compile(r"\{([^{}\"']+)\}")
_ABSENT = object()


def find(record: Any, name: str, default: Any = None) -> Any:
    """A dotted name reaches into an object, as `choices.text` does, or into each object of a list.

    A name that the record lacks is looked for in any other case.
    """
    if isinstance(record, list):
        return [find(each, name) for each in record]
    if not isinstance(record, dict):
        return default
    if name in record:
        return record[name]
    for key, value in record.items():
        if str(key).casefold() == name.casefold():
            return value
    outer, dot, inner = name.partition(".")
    return find(as_written(find(record, outer)), inner, default) if dot else default


class Fields:
    def __init__(self, setting: str) -> None:
        self._setting, self._is_template = setting, bool(_SLOT.search(setting))
        self.names = _SLOT.findall(setting) or [name.strip() for name in setting.split(",")]
        self._template = setting.replace("\\n", "\n").replace("\\t", "\t")  # a shell passes these on as two characters

    def text(self, record: dict[str, Any]) -> str:
        names = [self._setting] if self._setting in record else self.names
        values = {name: find(record, name, _ABSENT) for name in names}
        if len(names) == 1 and (self._setting in record or not self._is_template):
            return self._only(record, names[0], values[names[0]])
        texts = {name: "" if value is None else self._spelt(record, name, value) for name, value in values.items()}
        if self._is_template:
            return _SLOT.sub(lambda slot: texts[slot[1]], self._template) if any(texts.values()) else ""
        return "\n\n".join(filter(None, texts.values()))

    def reads_conversation(self, record: dict[str, Any]) -> bool:
        """Whether its `text` is the transcript of the whole record, because no field was chosen or found."""
        return self._setting == DataSettings.field and find(record, self._setting, _ABSENT) is _ABSENT

    def _only(self, record: dict[str, Any], name: str, value: Any) -> str:
        if isinstance(value, str) and not (name in TURN_LISTS and isinstance(as_written(value), list)):
            return value
        could_be_turns = record if value is _ABSENT and name == DataSettings.field else type(record)({name: value})
        if (messages := conversation(could_be_turns)) is not None:
            return transcript(messages)
        if value is None:
            raise UserError(f"{name!r} is null, not text. To skip such records, use --set 'data.field={{{name}}}'.")
        raise _not_text(record, name, value)

    def _spelt(self, record: dict[str, Any], name: str, value: Any) -> str:
        if isinstance(value, list) and all(isinstance(it, str) for it in value):
            return "\n".join(value)
        if not isinstance(value, str | int | float):
            raise _not_text(record, name, value)
        return str(value)


def _not_text(record: dict[str, Any], name: str, value: Any) -> UserError:
    if value is _ABSENT:
        names = field_names(record) or "none"
        return UserError(f"no field {name!r} (it has {names}). Choose one with --set data.field=NAME.")
    return UserError(
        f"{name!r} is of type {type(value).__name__}, not text. Fix or remove the record, or use --set data.field=NAME."
    )
