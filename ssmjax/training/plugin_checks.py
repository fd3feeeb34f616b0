"""A quick `ssmjax check` of each plug-in that training meets for the first time."""

import dataclasses
import hashlib
import json
from contextlib import suppress
from pathlib import Path

from ssmjax.errors import UserError
from ssmjax.files import cache_folder, write_atomically
from ssmjax.models.checks import check_model
from ssmjax.models.contract import LanguageModel
from ssmjax.models.kernel_choice import without_kernels
from ssmjax.models.mixers.registry import option_types
from ssmjax.models.stack import Stack
from ssmjax.ops.recurrences import Recurrence
from ssmjax.reporting import Reporter
from ssmjax.settings import plugins


def check_plugins(model: LanguageModel, model_name: str, reporter: Reporter) -> None:
    """A model that misreads padding or resets trains without complaint, and only then decodes wrongly."""
    for name in dict.fromkeys([model_name, *(model.block_mixers() if isinstance(model, Stack) else ())]):
        if (reference := plugins.Reference.parse(name)) is None:
            continue
        source = Path(getattr(reference.load(), "__file__", None) or "")
        content = source.read_bytes() if source.is_file() else name.encode()
        options = getattr(model, "mixer_options", {})
        key = hashlib.sha256(content + f"\0{reference.attribute} {options}".encode()).hexdigest()
        record = cache_folder("checked") / f"{key}.json"
        try:
            problems = list(json.loads(record.read_bytes())["problems"])
        except (OSError, ValueError, KeyError, TypeError):
            reporter.note(
                f"Checking {reference.attribute} against the contract. That happens once for each new plug-in."
            )
            problems = _problems(model, name, whole=name == model_name)
            with suppress(OSError):
                record.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(record, json.dumps({"problems": problems}).encode())
        if problems:
            more = f"It has {len(problems) - 1} more faults. " if problems[1:] else ""
            reporter.warn(f"{name} breaks the contract. {problems[0]} {more}`ssmjax check {name}` tells more.")


def _problems(model: LanguageModel, name: str, whole: bool) -> list[str]:
    changes: dict = {"precision": "fp32", "rematerialize": False}
    if isinstance(model, Stack) and not whole:  # one block of the model, around this mixer
        options = {key: value for key, value in model.mixer_options.items() if key in option_types(name)}
        changes |= {"depth": 1, "vocabulary_size": 256, "context": 32, "mixers": (name,), "mixer_options": options}
        changes |= {"recurrence": "exclusive"} if hasattr(model, "recurrence") else {}
    found = plugins.resolve("plug-in", name, {})
    recurrence = found if isinstance(found, Recurrence) else None
    try:
        findings = check_model(
            dataclasses.replace(without_kernels(model), **changes), name, recurrence, whole=whole, quick=True
        )
        return [finding.problem for finding in findings if finding.problem]
    except UserError:  # it cannot be checked at this size, which is no reason not to train
        return []
