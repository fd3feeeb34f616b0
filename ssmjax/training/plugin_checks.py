"""What would make a model's results mislead. Each new plug-in gets a quick `ssmjax check`."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ssmjax.errors import UserError
from ssmjax.files import cache_folder, write_atomically
from ssmjax.models.checks import check_model
from ssmjax.models.contract import LanguageModel
from ssmjax.models.kernel_choice import without_kernels
from ssmjax.models.mixers.options import idle_options, options_for
from ssmjax.ops.recurrences import Recurrence
from ssmjax.reporting import Reporter
from ssmjax.settings import plugins


def faults(model: LanguageModel, model_name: str, reporter: Reporter) -> Iterator[str]:
    """A model that reads ahead, or misreads padding or resets, trains well and only then decodes wrongly."""
    named, used = model.mixer_names(), model.block_mixers()
    options = getattr(model, "mixer_options", {})
    if unused := named[len(used) :]:
        yield f"model.depth is {len(used)}, so no block has the mixer {unused[0]}. Add --set model.depth={len(named)}."
    if named and (idle := idle_options(named, options)):
        reporter.note(f"No mixer of this model has {' or '.join(idle)}, so that has no effect.")
    for name in dict.fromkeys([model_name, *used]):
        if (reference := plugins.Reference.parse(name)) is None:
            continue
        source = Path(getattr(reference.load(), "__file__", None) or "")
        content = source.read_bytes() if source.is_file() else name.encode()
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
            yield f"{name} breaks the contract. {problems[0]} {more}`ssmjax check {name}` tells more."


def _problems(model: LanguageModel, name: str, whole: bool) -> list[str]:
    changes: dict = {"precision": "fp32", "rematerialize": False}
    if not whole:  # one block of the model, around this mixer
        options = options_for([name], getattr(model, "mixer_options", {}))
        changes |= {"depth": 1, "vocabulary_size": 256, "context": 32, "mixers": (name,), "mixer_options": options}
        changes |= {"without_mlp": () if model.has_mlp(name) else (name,)}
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
