"""The one runner of sweeps and probes. A search calls it again for each round of trials, with the same pool."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ssmjax.errors import UserError
from ssmjax.experiments.grid import Trial
from ssmjax.experiments.pool import Place, Pool, places
from ssmjax.experiments.trials import Study
from ssmjax.runs.reader import outline

_AS_INPUTS = ("seed", "learning_rate", "weight_decay")  # of the compiled step


def run_trials(
    study: Study, trials: Sequence[Trial], pool: Pool, parallel: int = 1, may_all_fail: bool = False
) -> Iterator[tuple[Trial, dict[str, Any]]]:
    """Each trial with its scores or its `error`, as it ends. Mistakes come before any trial starts.

    Once the pool has been stopped, the other trials are left out.
    """
    if (findings := pool.one(study.check, trials)) is None:
        return
    if len(findings.mistakes) == len(trials) and not may_all_fail:
        raise UserError(next(iter(findings.mistakes.values())))
    where = [Place()] if parallel == 1 else places(findings.platform, findings.devices, parallel, os.environ)
    sound = {trial.name: trial for trial in trials}
    with pool.reporter.task("trials", len(trials)) as advance:
        for name, mistake in findings.mistakes.items():
            yield sound.pop(name), {"error": UserError(mistake)}
            advance(1)
        for name, result in pool.each(study.run, sound, where, _programs(study, sound.values())):
            yield sound[name], {"error": result} if isinstance(result, Exception) else result
            advance(1)


def _programs(study: Study, trials: Iterable[Trial]) -> dict[str, str]:
    """Trials that differ only in their seed and rates share a process, which then compiles once.

    Any other would report its forerunner's peak memory. A finished trial may go to any process, but it is scored with
    the same compiled code as the others of its kind, so it joins those that have yet to train.
    """
    programs = {
        trial.name: repr({key: it for key, it in study.changes_of(trial).items() if not key.endswith(_AS_INPUTS)})
        for trial in trials
    }
    to_train = {it for name, it in programs.items() if outline(study.out / name)["state"] != "completed"}
    return {name: it for name, it in programs.items() if it in to_train}
