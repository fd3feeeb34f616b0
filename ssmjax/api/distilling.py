"""What `train` and `resume` do for a student, before its stages and after them."""

import dataclasses
import time

import jax

from ssmjax.api.teacher_table import teacher_table
from ssmjax.hardware import hosts
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build
from ssmjax.training.budget import Ledger, budget_seconds
from ssmjax.training.experiment import Experiment
from ssmjax.training.running import Summary

TABLE_SHARE = 0.2  # of the budget
_LEAST_TABLE_SECONDS = 300  # without a budget


def announce_student(experiment: Experiment) -> None:
    from ssmjax.convert.hf.families import fit  # slow to import

    if family := fit(experiment.model).family:
        experiment.reporter.note(f"This student will export to transformers, as a {family.model_type}.")
    else:
        experiment.reporter.note(
            "Only ssmjax will run this student: transformers and llama.cpp have no such model. "
            "They do run a Llama's student with --swap mamba2."
        )
    if len(experiment.held_out.tokens) < 2:
        experiment.reporter.warn("No text is held out, so the last table will have no scores. Give --val-data.")


def with_teacher_table(summary: Summary, folder: RunFolder, reporter: Reporter) -> Summary:
    """A finished student's. It has whatever training left of the budget."""
    if summary.stopped_by or summary.signal or not hosts.is_leader():
        return summary
    settings = build(Settings, folder.manifest().settings)
    if not settings.swap:
        return summary
    if jax.process_count() > 1:  # the others would not wait for it
        reporter.note(f"For the table beside the teacher, run `ssmjax resume {folder.path}` in one process.")
        return summary
    started = time.monotonic()
    if ledger := Ledger.read(folder.path):
        seconds = budget_seconds(settings) - ledger.seconds
    else:
        seconds = max(_LEAST_TABLE_SECONDS, TABLE_SHARE * sum(it["seconds"] for it in summary.stages.values()))
    table = teacher_table(folder, seconds, reporter)
    return dataclasses.replace(summary, teacher_table=table, seconds=summary.seconds + time.monotonic() - started)
