"""The one runner of sweeps and probes. A search calls it again for each round of trials, with the same pool."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from ssmjax.errors import UserError
from ssmjax.experiments.grid import Trial
from ssmjax.experiments.pool import Place, Pool, places
from ssmjax.experiments.trials import Findings, Study


def run_trials(
    study: Study, trials: Sequence[Trial], pool: Pool, parallel: int = 1
) -> Iterator[tuple[Trial, dict[str, Any]]]:
    """Each trial with its scores or its `error`, as it ends. Mistakes come before any trial starts.

    Once the pool has been stopped, the other trials are left out.
    """
    if (findings := _check(study, trials, pool)) is None:
        return
    if len(findings.mistakes) == len(trials):
        raise UserError(next(iter(findings.mistakes.values())))
    where = [Place()] if parallel == 1 else places(findings.platform, findings.devices, parallel, os.environ)
    sound = {trial.name: trial for trial in trials}
    with pool.reporter.task("trials", len(trials)) as advance:
        for name, mistake in findings.mistakes.items():
            yield sound.pop(name), {"error": mistake}
            advance(1)
        for name, result in pool.each(study.run, sound, where):
            yield sound[name], {"error": str(result)} if isinstance(result, Exception) else result
            advance(1)


def _check(study: Study, trials: Sequence[Trial], pool: Pool) -> Findings | None:
    findings = dict(pool.each(study.check, {"": trials}, [Place()])).get("")
    if isinstance(findings, Exception):
        raise findings
    return findings
