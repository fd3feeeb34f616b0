"""Everything that a run's page shows, as JSON values. The dashboard and the report share it."""

import math
import threading
import time
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ssmjax.pages import figures
from ssmjax.pages.comparison import probe_accuracies
from ssmjax.pages.markers import damage, read_markers
from ssmjax.pages.series import chart_series
from ssmjax.pages.token_map import token_map
from ssmjax.runs import manifest, metric_blocks, probe_results, status
from ssmjax.runs.logs import SAMPLES
from ssmjax.runs.metric_log import MetricLog
from ssmjax.runs.profiles import NAME as PROFILE
from ssmjax.runs.reader import description, mapping, newest_snapshot, outline
from ssmjax.runs.safe_files import modified_at, own_file, own_tree, read_last_objects, read_object
from ssmjax.runs.stored_arrays import UNREADABLE, open_arrays

_SKIM_ABOVE_BYTES = 1 << 24
_MOST_SAMPLE_BYTES = 1 << 21
_BUCKETS_WITHOUT_A_SERVER = 1500  # more than usual, as zooming cannot ask for detail


class RunView:
    def __init__(self, run: Path) -> None:
        self._run, self._log, self._lock = run, MetricLog(run), threading.Lock()

    def progress(
        self,
        stage: str | None = None,
        *,
        buckets: int = 500,
        first: float = -math.inf,
        last: float = math.inf,
        hurry: bool = False,
    ) -> dict[str, Any]:
        """What changes with each step, for one stage or else the latest. In a `hurry`, a long log is only skimmed."""
        with self._lock:
            skimmed = hurry and self._log.unread_bytes() > _SKIM_ABOVE_BYTES
            log = MetricLog(self._run, metric_blocks.skim) if skimmed else self._log
            # The state is read first, so that a finished run never comes with an unfinished log.
            shown = outline(self._run)
            log.update()
            names = [*log.stages] or [it["name"] for it in shown["stages"][:1]]
            stage = stage or (names[-1] if names else None)
            shown |= {"stage": stage, "skimmed": skimmed, "damaged_lines": log.damaged, **_times(shown, log)}
            shown |= {"figures": {}, "series": {}, "not_finite": [], "baselines": {}, "counters": []}
            if stage_log := log.stages.get(stage or ""):
                shown |= {"figures": figures.stage_figures(stage_log), "baselines": stage_log.baselines}
                shown |= chart_series(stage_log, buckets, first, last) | {"counters": sorted(stage_log.counters)}
        shown["tokens_per_second"] = shown["figures"].get("tokens_per_second")
        shown |= {"markers": read_markers(self._run), "markers_damage": damage(self._run)}
        changes = [modified_at(self._run, name) for name in (manifest.NAME, SAMPLES, PROFILE, probe_results.NAME)]
        version = str([*changes, shown["snapshot"], shown["started_at"]])
        return shown | {"details_version": version}

    def contents(self, buckets: int = _BUCKETS_WITHOUT_A_SERVER) -> dict[str, Any]:
        """All that a page needs without a server, with the latest stage first."""
        latest = self.progress(buckets=buckets)
        others = [it["name"] for it in latest["stages"] if it["name"] != latest["stage"]]
        return {
            "name": self._run.resolve().name,
            "taken_at": time.time(),
            "progress": [latest, *(self.progress(name, buckets=buckets) for name in others)],
            "details": self.details(),
        }

    def details(self) -> dict[str, Any]:
        """What changes seldom, and only when `details_version` does."""
        described, snapshot = description(self._run), newest_snapshot(self._run)
        return {
            "settings": mapping(described.get("settings")),
            "provenance": {name: described.get(name) for name in ("device", "versions", "hashes", "parents")},
            "parts": mapping(read_object(self._run, status.NAME).get("parts")) or self._stored_parts(snapshot),
            "samples": read_last_objects(self._run, SAMPLES, _MOST_SAMPLE_BYTES),
            "profiles": mapping(read_object(self._run, PROFILE).get("stages")),
            "probe": probe_accuracies(self._run),
            "token_map": token_map(self._run, snapshot),
        }

    def _stored_parts(self, snapshot: str | None) -> dict[str, dict[str, list[int]]]:
        shapes: dict[str, list[int]] = {}
        try:
            if snapshot and (folder := own_tree(self._run, f"{snapshot}/weights")):
                shapes = {name: list(it.shape) for name, it in open_arrays(folder)}
            elif path := own_file(self._run, "model.safetensors"):
                with safe_open(path, "numpy") as file:
                    shapes = {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}
        except (*UNREADABLE, SafetensorError):  # training may prune a checkpoint while it is being read
            return {}
        parts: dict[str, dict[str, list[int]]] = {}
        for name, shape in shapes.items():
            part, _, tensor = name.partition(".")
            parts.setdefault(part, {})[tensor] = shape
        return parts


def _times(shown: dict[str, Any], log: MetricLog) -> dict[str, float | None]:
    if not log.stages:
        return {"elapsed_seconds": None, "remaining_seconds": None}
    pace = figures.seconds_a_step([*log.stages.values()][-1]) if shown["state"] == "running" else None
    return {
        "elapsed_seconds": sum(map(figures.elapsed_seconds, log.stages.values())),
        "remaining_seconds": pace and pace * sum(max(0, it["steps"] - it["done"]) for it in shown["stages"]),
    }
