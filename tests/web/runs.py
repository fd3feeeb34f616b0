"""Run folders written line by line, for the tests of the dashboard."""

import itertools
import json
import os
import time

HOSTILE = "</script><img src=x onerror=window.broken=1><a href='https://example.invalid'>&amp;</a>"


def lines(steps, stage="main", **values):
    """Each value is a constant or a function of the step."""
    plain = {"loss": lambda step: 2 + 1 / step, "gradient_norm": 0.5, "seconds": 0.25, "tokens": 100, "mfu": None}
    rows = (
        {"stage": stage, "step": step}
        | {name: it(step) if callable(it) else it for name, it in (plain | values).items()}
        for step in steps
    )
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)


def append(run, text):
    with (run / "metrics.jsonl").open("a") as file:
        file.write(text)


def write_run(run, log="", steps=100, stage="main", **settings):
    run.mkdir(parents=True, exist_ok=True)
    settings = {"model": {"name": "ssm"}, "stages": [{"name": stage, "steps": steps}], **settings}
    stored = {"format_version": 1, "recipe": "test", "settings": settings, "hashes": {}, "parents": {}, "device": {}}
    (run / "run.json").write_text(json.dumps(stored | {"versions": {}, "resumed_on": []}))
    (run / "metrics.jsonl").write_text(log)
    return run


def write_running_run(run, log, **settings):
    """Its last sign of life is an hour from now."""
    (write_run(run, log, **settings) / "status.json").write_text('{"state": "running"}')
    os.utime(run / "status.json", (time.time() + 3600,) * 2)
    return run


def write_trial(run, loss, steps=20, terms=None, objective="next_token", **settings):
    """A run of 20 steps that is evaluated at its last. Its checkpoint has only the scores."""
    log = lines(range(1, steps + 1), loss=loss, val_loss=lambda step: loss if step == 20 else None)
    write_run(run, log, stages=[{"name": "main", "steps": 20, "objective": {"name": objective}}], **settings)
    scores = {name: {"value": value} for name, value in ({"next_token": loss} | (terms or {})).items()}
    totals = {"steps": steps, "tokens": 100 * steps, "seconds": steps / 4, "scores": scores}
    (snapshot := run / f"snapshots/1-main-{steps}").mkdir(parents=True)
    (snapshot / "progress.json").write_text(json.dumps({"stages": {"main": totals}}))
    return run


def write_probe(folder):
    """`good` is right at every length, and `poor` only at the trained one. The lower rate is the better."""
    for mixer, seed, rate in itertools.product(("good", "poor"), range(3), (0.01, 0.1)):
        model = {"name": "stack", "mixers": [mixer]}
        run = write_trial(folder / f"{mixer}-{seed}-{rate}", 1 + rate, model=model, seed=seed)
        facts = {"task": "parity", "mixers": mixer, "seed": seed, "learning_rate": rate, "trained_length": 16}
        accuracies = {16: 0.99, 32: 0.99 if mixer == "good" else 0.7, 128: 0.98 if mixer == "good" else 0.55}
        rows = [
            facts | {"length": length, "chance": 0.5, "accuracy": accuracy - rate - seed / 100}
            for length, accuracy in accuracies.items()
        ]
        (run / "probe.json").write_text(json.dumps(rows))
    return folder
