"""A run's row of a table, from what its folder records. It needs no JAX, and follows no link out of the run."""

import functools
import hashlib
import json
import math
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from ssmjax.data.counts import HeldOut, Portion
from ssmjax.data.tokenizers import Tokenizer, load_tokenizer
from ssmjax.errors import UserError
from ssmjax.runs import groups, ranking, reader, trial_record
from ssmjax.runs.ranking import NEXT_TOKEN, Row
from ssmjax.runs.reader import mapping
from ssmjax.runs.safe_files import conform, modified_at, own_file, own_tree, read_object, replace_file

MEASURED = "measured.json"
TEACHER_TABLE = "teacher_table.json"
_HELD_OUT = "held_out.npz"
_ENDING = 200  # characters


class Measured(msgspec.Struct):
    """What only a loaded model can tell, kept with the run so that it is found out once."""

    state_bytes: int | None = None
    decoding_tokens_per_second: float | None = None
    decoded_on: str | None = None  # the device
    snapshot: str | None = None  # whose weights `validation` is of
    validation: dict[str, Any] | None = None  # what `evaluate` returned

    @classmethod
    def read(cls, run: Path) -> "Measured":
        return conform(read_object(run, MEASURED), cls, cls())

    def keep(self, run: Path) -> None:
        with suppress(OSError):  # a folder that is read-only is measured each time
            replace_file(run / MEASURED, json.dumps(msgspec.to_builtins(self)).encode())

    def costs(self) -> Row:
        return {key: getattr(self, key) for key in ("state_bytes", "decoding_tokens_per_second", "decoded_on")}


class _Needles(msgspec.Struct):
    found: int
    of: int


class _Contender(msgspec.Struct):
    """What a table of several students shows of one row of a teacher table."""

    kl: float | None
    needles: dict[Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,9}\Z")], _Needles]  # by length


def stored(run: Path, *, test: bool = True) -> Row:
    """For `ranking.rank`, once it has a `group`. It has the scores on a sweep's test text, if there are any and `test`.

    Otherwise they are those of the newest checkpoint on its validation data.
    """
    description = reader.description(run)
    hashes = mapping(description.get("hashes"))
    snapshot = reader.newest_snapshot(run)
    totals = saved_stages(run)
    stages = conform(mapping(description.get("settings")).get("stages"), list[dict[str, Any]], []) or [{}]
    last = stages[-1]
    measured = Measured.read(run)

    terms = _values(mapping(totals.get(str(last.get("name")))).get("scores"))
    row = {
        "main_score": ranking.main_term(conform(description.get("main_score"), str), terms),
        "objective": conform(mapping(last.get("objective")).get("name"), str),
        "terms": terms,
        "seq_len": conform(last.get("seq_len"), int),
        "tokenizer": conform(hashes.get("tokenizer"), str),
        "scored_on": "validation",
        **_held_out(run, modified_at(run, _HELD_OUT)),
    }
    if records := of_records(hashes, str(last.get("name"))):
        row["held_out"] = records
    if measured.validation and measured.snapshot == snapshot:
        row |= of_evaluation(measured.validation, terms)
    if test and (tested := test_scores(run)):
        row |= tested
        row["main_score"] = row["main_score"] if row["main_score"] in row["terms"] else NEXT_TOKEN
    row["parameters"] = conform(reader.outline(run)["parameters"], int)
    return row | headline(row) | training_costs(totals.values()) | measured.costs() | adjustments(run) | of_student(run)


def saved_stages(run: Path) -> Row:
    """Each stage's totals, as the newest checkpoint records them."""
    snapshot = reader.newest_snapshot(run)
    return mapping(read_object(run, f"{snapshot}/progress.json").get("stages")) if snapshot else {}


def in_groups(runs: Sequence[tuple[str, Path | None]]) -> list[Row]:
    """`groups.group` for each name and folder. A sweep's trials keep its names, which leave out what it adjusted."""
    found = groups.group([(name, reader.traits(run)) for name, run in runs])
    records = [trial_record.read(run) if run else None for _, run in runs]
    names = [record.group for record in records if record]
    if len(names) == len(found):
        pairs = {(name, facts["group"]) for name, facts in zip(names, found, strict=True)}
        if len(pairs) == len(set(names)) == len({facts["group"] for facts in found}):  # they are the same groups
            return [facts | {"group": name} for name, facts in zip(names, found, strict=True)]
    return found


def is_of_a_search(run: Path) -> bool:
    """Whether a sweep only tried it on the way to a tuned value, so that it belongs in no table."""
    record = trial_record.read(run)
    return record is not None and record.role == "search"


def of_evaluation(result: Mapping[str, Any], earlier: Mapping[str, float | None] | None = None) -> Row:
    """From what `evaluate` returns. Its terms replace any `earlier` ones of the same weights on the same data."""
    loss, bits = (conform(result.get(key), float) for key in ("loss", "bits_per_byte"))
    return {
        "terms": {**(earlier or {}), **_values(result.get("terms"))},
        "seq_len": conform(result.get("seq_len"), int),
        "bytes_per_token": loss / math.log(2) / bits if loss and bits else None,
    }


def test_scores(run: Path) -> Row:
    """Empty unless a sweep has scored the run's newest weights on a test text."""
    record = trial_record.read(run)
    if not (record and record.test and record.test_snapshot == reader.newest_snapshot(run)):
        return {}
    return of_evaluation(record.test) | {"held_out": fingerprint(str(record.test_digest)), "scored_on": "test"}


def adjustments(run: Path | None) -> Row:
    """What a sweep chose for the run, and whether it diverged with that."""
    record = run and trial_record.read(run)
    return {key: getattr(record, key) for key in ("matched", "tuned", "at_edge", "diverged")} if record else {}


def of_student(run: Path | None) -> Row:
    """Empty unless the run's newest weights have a teacher table."""
    table = read_object(run, TEACHER_TABLE) if run else {}
    if not run or table.get("snapshot") != reader.newest_snapshot(run):
        return {}
    models = conform(table.get("models"), list[_Contender], [])
    names = ("teacher", "student", "state_off", "untrained_window")
    if len(models) != len(names):
        return {}
    return {"beside_teacher": dict(zip(names, msgspec.to_builtins(models), strict=True))}


def headline(row: Row) -> Row:
    """The `loss` is the main score. By the text of the model that it began with, a run that learned least might win."""
    is_of_text = row["main_score"] == NEXT_TOKEN
    bits = ranking.value(row, ranking.BITS_PER_BYTE) if is_of_text else None
    return {"loss": row["terms"].get(row["main_score"]), "bits_per_byte": bits}


def training_costs(stages: Iterable[Any]) -> Row:
    """Of all the stages together. Their seconds are those of the steps alone."""
    stages = list(map(mapping, stages))
    tokens = sum(conform(stage.get("tokens"), int, 0) for stage in stages)
    seconds = sum(conform(stage.get("seconds"), float, 0.0) for stage in stages)
    return {"tokens": tokens, "seconds": seconds, "training_tokens_per_second": tokens / seconds if seconds else None}


def fingerprint(text: str) -> Row:
    """Enough to know a held-out text again, even if another tokenizer began it a little earlier."""
    whole, ending = (hashlib.sha256(it.encode(errors="replace")).hexdigest()[:16] for it in (text, text[-_ENDING:]))
    return {"digest": whole, "ending": ending, "length": len(text)}


def of_text(tokenizer: Tokenizer, tokens: np.ndarray) -> Row:
    """The fingerprint of held-out tokens. Tokenizers part documents differently: with a token, or with blank lines."""
    return fingerprint("".join(tokenizer.decode(tokens[tokens != tokenizer.end_of_text]).split()))


def of_records(hashes: Mapping[str, Any], stage: str) -> Row | None:
    """The fingerprint of a stage's data, if that is records and not running text."""
    if f"examples of stage {stage}" not in hashes:
        return None
    return fingerprint(str(hashes.get(f"data of stage {stage}"))) | {"records": True}


def _values(terms: Any) -> dict[str, float | None]:
    return {name: conform(mapping(term).get("value"), float) for name, term in mapping(terms).items()}


@functools.lru_cache(1024)
def _held_out(run: Path, modified_at: float | None) -> Row:
    """`modified_at` only keys the cache."""
    path, folder = own_file(run, _HELD_OUT), own_tree(run, "tokenizer")
    if path and folder:
        with suppress(UserError, OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile, msgspec.DecodeError):
            tokenizer = load_tokenizer(folder)
            with np.load(path) as arrays:
                portions = msgspec.json.decode(str(arrays.get("portions", "[]")), type=tuple[Portion, ...])
                text = HeldOut(arrays["tokens"], portions=portions)
            bits = text.bits_per_byte(math.log(2), tokenizer.byte_lengths())  # at one bit a token
            return {"held_out": of_text(tokenizer, text.tokens), "bytes_per_token": bits and 1 / bits}
    return {"held_out": None, "bytes_per_token": None}
