"""What release 1 left in tests/data/release_1, and how to observe the same things today.

Never regenerate or edit that folder: it stands for what users have on their disks. The tests beside this file use only
the public API, so they hold however the private modules are arranged.
"""

import json
import runpy
import shutil
from pathlib import Path

import httpx
import numpy as np
import pytest

import ssmjax

RELEASE = Path(__file__).parents[1] / "data" / "release_1"
PLUGINS, TEXT = RELEASE / "plugins", RELEASE / "inputs" / "story.txt"
DLM_RUN = RELEASE.parent / "run_format_1" / "dlm"
ROUNDING = 1e-4
RECORDS_AS_RELEASED = {"data.split": "end"}  # a new run holds out other records


def expected(name):
    return json.loads((RELEASE / "expected" / f"{name}.json").read_text())


def copy_run(name, folder):
    return shutil.copytree(RELEASE / "runs" / name, folder / name)


def settings_of(name):
    """Every setting of a stored run, spelled out, so that nothing depends on a built-in recipe."""
    return json.loads((RELEASE / "runs" / name / "run.json").read_text())["settings"]


def data_of(name):
    return RELEASE / "inputs" / settings_of(name)["data"]["paths"][0]


def write_recipe(path, settings):
    path.write_text(f"def get_config():\n    return {settings!r}\n")
    return path


def client(server):
    return httpx.Client(base_url=server.url, trust_env=False, timeout=120)


def differences(promised, actual, place=""):
    """Where `actual` falls short. Its dictionaries may have more keys, and its floats may differ by rounding."""
    if isinstance(promised, dict) and isinstance(actual, dict):
        gone = [f"{place}/{key} is gone" for key in promised if key not in actual]
        kept = [key for key in promised if key in actual]
        return gone + [it for key in kept for it in differences(promised[key], actual[key], f"{place}/{key}")]
    if isinstance(promised, list) and isinstance(actual, list) and len(promised) == len(actual):
        pairs = enumerate(zip(promised, actual, strict=True))
        return [it for index, pair in pairs for it in differences(*pair, f"{place}/{index}")]
    wanted = pytest.approx(promised, rel=ROUNDING, abs=1e-5) if isinstance(promised, float) else promised
    return [] if actual == wanted else [f"{place} was {promised!r} and is now {actual!r}"]


def history(run):
    """The log, without what depends on the clock."""
    steady = ("stage", "step", "loss", "val_loss", "next_token", "baselines", "replies", "decisions", "branches")
    return [{key: line[key] for key in steady if key in line} for line in ssmjax.read_metrics(run)]


def behaviour(source):
    """What a run or an export holds, and what its model computes."""
    import jax

    trained = ssmjax.load(source)
    tokens = np.array([[3, 1, 4, 1, 5, 9, 2, 6]], np.int32)
    logits, _ = jax.jit(lambda params: trained.model(params, tokens))(trained.params)
    weights = jax.tree_util.tree_leaves_with_path(trained.params)
    text = trained.tokenizer.decode(np.arange(trained.tokenizer.vocabulary_size)[-12:])
    return {
        "weights": {".".join(it.key for it in path): str(weight.shape) for path, weight in weights},
        "logits": logits[0, -1, :12].tolist(),
        "vocabulary_size": trained.tokenizer.vocabulary_size,
        "decoded": text,
        "encoded": trained.tokenizer.encode(text).tolist(),
    }


def page(folder, name):
    """What the dashboard's routes say of a run, of the things that come from its stored files."""
    with ssmjax.dashboard(folder, port=0) as server, client(server) as http:
        listed = next(it for it in http.get("/api/runs").json()["runs"] if it["name"] == name)
        progress, details = (http.get(f"/api/{it}", params={"run": name}).json() for it in ("progress", "details"))
    return {
        "listed": {key: listed[key] for key in ("state", "recipe", "parameters", "stages", "last", "best_val_loss")},
        "progress": {key: progress[key] for key in ("state", "started_at", "markers", "baselines", "damaged_lines")},
        "details": {key: details[key] for key in ("parts", "samples")},
        "profiles": details["profiles"],
    }


def _train_recipe_file(folder):
    reporter = runpy.run_path(str(PLUGINS / "reporter.py"))["Tally"]()
    summary = ssmjax.train(PLUGINS / "recipe.py", data=TEXT, out=folder / "run", reporter=reporter)
    sample = ssmjax.load(summary.run).sample("the", temperature=0, max_tokens=6)
    tasks = {stage: reporter.tasks[stage] for stage in summary.stages}
    return {"history": history(summary.run), "sample": sample, "tasks": tasks}


def _train(folder, base, data, settings):
    stored = settings_of(base)
    # A recipe's vocabulary size would not follow a change of tokenizer.
    del stored["model"]["vocabulary_size"]
    recipe = write_recipe(folder / "recipe.py", stored)
    summary = ssmjax.train(recipe, data=data, out=folder / "run", settings=settings)
    return {"history": history(summary.run)}


def _train_scan(folder):
    settings = {"model.depth": 1, "model.recurrence": f"{PLUGINS}/cells.py:fast", "reset_at_documents": True}
    settings |= {"objective": f"{PLUGINS}/objectives.py:Noisy", "data.field": "prompt", "data.tokenizer": "bpe:258"}
    return _train(folder, "ssm", RELEASE / "inputs" / "replies.jsonl", settings | RECORDS_AS_RELEASED)


def _train_cell(folder):
    settings = {"model.depth": 1, "model.recurrence": f"{PLUGINS}/cells.py:bounded"}
    settings |= {"objective": f"{PLUGINS}/objectives.py:Smoothed", "objective.smoothing": 0.3}
    return _train(folder, "ssm", TEXT, settings)


def _fine_tune(folder, source, data, objective):
    stage = {"name": "tune", "objective": objective, "steps": 4, "batch_size": 2, "optimizer": {"learning_rate": 0.02}}
    recipe = write_recipe(
        folder / "recipe.py", {"model": {}, "precision": "fp32", "samples": {"tokens": 0}, "stages": [stage]}
    )
    summary = ssmjax.train(
        recipe,
        data=RELEASE / "inputs" / data,
        init_from=copy_run(source, folder),
        out=folder / "run",
        settings=RECORDS_AS_RELEASED,
    )
    return {"history": history(summary.run)}


# Each trains from the start in an empty folder, and returns what came of it.
PROGRAMS = {
    "recipe_file": _train_recipe_file,
    "cell": _train_cell,
    "scan": _train_scan,
    "replies": lambda folder: _fine_tune(folder, "finished", "replies.jsonl", f"{PLUGINS}/objectives.py:Replies"),
    "ssm_decisions": lambda folder: _fine_tune(folder, "ssm", "decisions.jsonl", "decisions"),
}
