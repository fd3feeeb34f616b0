import itertools
import json
import math
import signal
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.data.feeds import Layout
from ssmjax.experiments import figures, probe_figures
from ssmjax.experiments.measuring import state_bytes
from ssmjax.experiments.trials import Findings, Study
from ssmjax.models.registry import build_model
from ssmjax.objectives.probes import PROBES, UNSCORED, ProbeFeed
from ssmjax.settings.probes import probe_defaults
from ssmjax.settings.recipes import load_recipe
from tests.support import assert_same_run, finish, flags, losses, manual_example, start, wait_until

TINY = {"model.depth": 1, "model.width": 8, "steps": 4, "seq_len": 8, "objective.test_rows": 64}


def tiny(out=None, settings=None, **options):
    options = {"mixers": ["linear"], "lengths": [16], "rates": [0.01]} | options
    return ssmjax.probe("parity", settings=TINY | (settings or {}), out=out, **options)


def solve(task, probe, row):
    """The answers by position, worked out from the tokens alone as the manual describes them."""
    if task in ("parity", "modular"):
        return {n: sum(row[: n + 1]) % (2 if task == "parity" else probe.modulus) for n in range(len(row))}
    if task == "permutations":
        every, now, answers = list(itertools.permutations(range(probe.items))), tuple(range(probe.items)), {}
        for n, token in enumerate(row):
            now = tuple(now[place] for place in every[token])
            answers[n] = every.index(now)
        return answers
    if task == "recall":
        pairs = dict(zip(row[: 2 * probe.pairs : 2], row[1 : 2 * probe.pairs : 2], strict=True))
        assert sorted(filter(None, row[2 * probe.pairs :])) == sorted(pairs) and len(pairs) == probe.pairs
        assert 0 < min(pairs) <= max(pairs) < min(pairs.values())
        return {n: pairs[key] for n, key in enumerate(row) if key and n >= 2 * probe.pairs}
    markers = [n for n, token in enumerate(row) if token == probe.symbols + 1]
    if task == "copying":
        return dict(zip(markers, filter(None, row[: markers[0]]), strict=True))
    first, last = markers
    return {last: row[first + 1]}


@pytest.mark.parametrize(
    ("task", "options"), [*((task, {}) for task in PROBES), ("permutations", {"items": 4}), ("modular", {"modulus": 5})]
)
def test_the_targets_are_the_tasks_answers_and_chance_is_a_blind_guess(task, options):
    probe = PROBES[task](**options)
    for length in (probe.shortest, 37):
        tokens, targets = probe.draw(np.random.default_rng(0), 300, length)
        assert 0 <= tokens.min() <= max(tokens.max(), targets.max()) < probe.vocabulary_size
        for row, wanted in zip(tokens.tolist(), targets.tolist(), strict=True):
            assert {n: it for n, it in enumerate(wanted) if it != UNSCORED} == solve(task, probe, row)
    counts = np.unique(targets[targets != UNSCORED], return_counts=True)[1]
    assert 1 / len(counts) == probe.chance and counts.max() < 2 * counts.mean()


def test_a_long_test_of_tracking_does_not_score_its_easy_start():
    batches = PROBES["parity"](test_rows=100).test_batches([0], 256)
    targets = np.concatenate([batch["targets"] for batch in batches.each])
    assert len(np.unique(targets, axis=0)) == 100
    assert (targets[:, :192] == UNSCORED).all() and (targets[:, 192:] != UNSCORED).all()


def test_rows_depend_on_the_seed_and_step_and_not_on_how_a_step_is_split():
    def rows(seed=0, step=1, layout=Layout(1, 8)):  # noqa: B008
        return ProbeFeed(PROBES["recall"](), 32, [seed]).batch(step, layout)["tokens"].reshape(-1, 32).tolist()

    assert rows() == rows(layout=Layout(2, 4)) == [it for n in (0, 1) for it in rows(layout=Layout(1, 8, 2, 2, n))]
    assert rows(seed=1) != rows() != rows(step=2)


@pytest.mark.slow
def test_each_seed_is_reported_at_the_rate_that_validation_rows_choose(tmp_path, cli):
    arguments = ["probe", "parity", "--mixers", "linear", "--seeds", 2, "--rates", "0.001,0.03", "--lengths", 16]
    arguments += ["--out", tmp_path, *flags(TINY)]
    rows = json.loads(cli(*arguments, "--json").out)
    assert [(row["mixers"], row["seed"], row["length"], row["chance"]) for row in rows] == [
        ("linear", seed, length, 0.5) for seed in range(2) for length in (8, 16)
    ]
    assert any(row["accuracy"] != row["validation_accuracy"] for row in rows)

    for results in tmp_path.glob("*/probe.json"):  # make the two kinds of rows disagree on the better rate
        stored = json.loads(results.read_text())
        scores = (0.25, 0.75) if stored[0]["learning_rate"] == 0.03 else (0.75, 0.25)
        results.write_text(
            json.dumps([it | {"accuracy": scores[0], "validation_accuracy": scores[1]} for it in stored])
        )
    table = [line.split() for line in cli(*arguments).out.splitlines()]
    assert ["linear", "1", "0.03", "0.250", "0.250"] in table
    assert ["linear", "2", "8", "0.250", "±", "0.000", "0.250", "±", "0.000", "0.500"] in table
    assert {(row["learning_rate"], row["accuracy"]) for row in ssmjax.compare([tmp_path])} == {(0.03, 0.25)}


@pytest.mark.slow
def test_kept_results_never_stand_for_other_settings(tmp_path):
    first = tiny(tmp_path)
    (run,) = tmp_path.glob("parity-*")
    (run / "probe.json").write_text("[{")
    assert tiny(tmp_path) == first
    assert [row["length"] for row in tiny(tmp_path, lengths=[8])] == [8]
    (run / "probe.json").write_text(json.dumps([row | {"accuracy": -1} for row in first]))
    assert tiny(tmp_path)[0]["accuracy"] == -1
    assert tiny(tmp_path, {"steps": 12})[0]["accuracy"] > 0
    with pytest.raises(ssmjax.UserError, match=r"model\.width was 8 and is now 16"):
        tiny(tmp_path, {"steps": 12, "model.width": 16})
    assert (run / "probe.json").exists()


@pytest.mark.parametrize("step", [pytest.param(2, marks=pytest.mark.slow), 4])
def test_a_signal_ends_the_whole_probe_even_at_a_trials_last_step(tmp_path, step):
    class Interrupting(ssmjax.Reporter):
        def task(self, description, total, done=0):
            steps = itertools.count(1)

            def advance(amount, status=""):
                if description == "parity" and next(steps) == step:
                    signal.raise_signal(signal.SIGINT)

            return nullcontext(advance)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tiny(tmp_path / "stopped", seeds=2, reporter=Interrupting())
    finally:
        signal.signal(signal.SIGINT, earlier)
    (run,) = (tmp_path / "stopped").glob("parity-*")
    assert tiny(tmp_path / "stopped", seeds=2) == tiny(tmp_path / "whole", seeds=2)
    assert_same_run(run, tmp_path / "whole" / run.name)


def test_a_rate_that_diverges_does_not_end_the_others(caplog):
    assert len(tiny(settings={"steps": 40}, rates=[1e30, 0.01])) == 2
    assert "withheld" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["parrity"], "Did you mean 'parity'"),
        (["parity", "--mixers", "linear", "--mixers", "atention"], "Did you mean 'attention'"),
        (["parity", "--mixers", ","], "is empty"),
        (["parity", "--seeds", "0"], "at least 1"),
        (["parity", "--rates", "fast"], "a number"),
        (["parity", "--lengths", "0"], "at least 1"),
        (["parity", "--lengths", "1e12"], "at most"),
        (["parity", "--set", "model.mixers=linear"], "--mixers"),
        (["parity", "--set", "objective=next_token"], "Leave that setting out"),
        (["parity", "--set", "data.paths=book.txt"], "its own data"),
        (["parity", "--mixers", "linear", "--set", "model.mixer_options.window=4"], "None of these mixers"),
        (["parity", "--mixers", "attention", "--set", "model.context=64"], "context"),
        (["parity", "--vary", "seed=1,2"], "Use --seeds"),
        (["parity", "--mixers", "linear", "--vary", "model.mixer_options.head_size=4,8"], "None of these mixers"),
        (["parity", "--mixers", "linear", "--match", "paramters"], "Did you mean 'parameters'"),
        (["parity", "--mixers", "linear", "--plot", "figure.txt"], "not a figure's name"),
        (["recall", "--lengths", "16"], "at least 24"),
        (["recall", "--set", "objective.symbols=4"], "different keys"),
        (["permutations", "--set", "objective.items=20"], "between 2 and 6"),
    ],
)
def test_mistakes_show_before_anything_trains(cli, tmp_path, arguments, message):
    assert message in cli("probe", *arguments, "--out", tmp_path / "out", status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_kept_probe_takes_a_longer_list_of_mixers_and_any_length(tmp_path):
    settings = {key: value for key, value in TINY.items() if key != "model.depth"} | {"objective.test_rows": 2}
    ssmjax.probe("parity", mixers=["attention"], rates=[0.01], lengths=[8], settings=settings, out=tmp_path)
    mixers = ["attention", "linear,linear,linear"]
    rows = ssmjax.probe("parity", mixers=mixers, rates=[0.01], lengths=[1100], settings=settings, out=tmp_path)
    assert [row["length"] for row in rows] == [8, 1100] * 2
    assert sorted(ssmjax.load(run).model.depth for run in tmp_path.glob("parity-*")) == [2, 3]


@pytest.mark.slow
def test_an_option_goes_only_to_the_models_that_have_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual_example("decaying.py", tmp_path)
    mixers = ["decaying.py:Decaying", "linear,attention"]
    settings = {"model.width": 16, "model.depth": 2, "model.mixer_options.window": 4, "steps_per_call": 2}
    assert [row["mixers"] for row in tiny("out", settings, mixers=mixers, lengths=[8])] == mixers
    options = [ssmjax.load(run).model.mixer_options for run in sorted((tmp_path / "out").glob("parity-*"))]
    assert options == [{"head_size": 16}, {"window": 4}]  # the first is every probe's default


@pytest.mark.slow
@pytest.mark.parametrize("task", PROBES)
def test_the_published_sizes_train(task):
    settings = {"steps": 1, "batch_size": 1, "objective.test_rows": 1, "model.depth": 1}
    rows = ssmjax.probe(task, mixers=["linear"], published=True, rates=[0.01], lengths=[256], settings=settings)
    assert rows[0]["trained_length"] == {"parity": 40, "modular": 40, "permutations": 32, "copying": 4096}.get(
        task, 256
    )


@pytest.mark.slow
def test_parity_tells_the_exclusive_update_from_a_linear_one():
    rows = ssmjax.probe("parity", mixers=["exclusive", "linear"], rates=[0.01, 0.02], lengths=[256])
    at_256 = {row["mixers"]: row["accuracy"] for row in rows if row["length"] == 256}
    assert at_256["exclusive"] > 0.9 and at_256["linear"] < 0.55


@pytest.mark.slow
def test_the_command_saves_and_exits_as_a_signal_asks(tmp_path):
    process = start("probe", "parity", "--mixers", "linear", "--out", tmp_path, *flags(TINY | {"steps": 10**6}))
    wait_until(lambda: any(log.stat().st_size for log in tmp_path.glob("*/metrics.jsonl")), process)
    process.terminate()
    assert "goes on from here" in finish(process, -signal.SIGTERM)[1]
    assert ssmjax.load(next(tmp_path.glob("parity-*"))).progress.step > 0


@pytest.mark.slow
def test_a_copy_of_a_built_in_mixer_ties_with_its_original(tmp_path):
    (tmp_path / "copied.py").write_text((Path(ssmjax.__file__).parent / "models/mixers/mamba2.py").read_text())
    mixers = ["mamba2", f"{tmp_path}/copied.py:Mamba2"]
    # At this width its own defaults would give the copy other heads and a larger state.
    original, copy = tiny(tmp_path / "out", {"model.width": 16}, mixers=mixers, lengths=[8])
    for key in ("accuracy", "validation_accuracy", "parameters", "state_bytes"):
        assert original[key] == copy[key]
    assert original["verdict"] == copy["verdict"] == "tie"
    first, second = (tmp_path / "out").glob("parity-*")
    assert losses(first) == losses(second) and ssmjax.load(first).model.precision == "fp32"


@pytest.fixture
def pretended(monkeypatch):
    """Trials that do not train. Validation rows favour a rate of 0.04, and the reported rows the lowest one."""
    models = {}

    def run(study, trial, reporter):
        rate = trial.settings["optimizer.learning_rate"]
        model = build_model(load_recipe(study.recipe, study.changes_of(trial)), 2)
        models[trial.name] = model
        row = {"length": 8, "trained_length": 8, "chance": 0.5, "test_rows": 64, "accuracy": 0.9 - rate}
        row["validation_accuracy"] = 0.9 - abs(math.log2(rate / 0.04)) / 10
        row |= {"parameters": arrays.count(model.plan()), "state_bytes": state_bytes(model, 8)}
        return {"rows": [row | study.scorer.facts[trial.name]]}

    monkeypatch.setattr(Study, "run", run)
    monkeypatch.setattr(Study, "check", lambda *_, **__: Findings({}, "cpu", 1))
    return models


def test_the_default_search_goes_on_to_the_rate_that_validation_rows_choose(pretended):
    (row,) = tiny(rates=[])
    assert row["learning_rate"] == 0.04
    assert [name.rpartition("rate")[2] for name in pretended] == ["0.01", "0.02", "0.005", "0.04", "0.08"]


@pytest.mark.slow
def test_varied_states_are_drawn_for_models_of_one_size(pretended, tmp_path):
    vary = {"model.mixer_options.head_size": [4, 16]}
    rows = tiny(None, {"model.width": 16}, mixers=["deltanet", "attention"], vary=vary, plot=tmp_path / "state.svg")
    assert [row["group"] for row in rows] == ["deltanet, head_size=4", "deltanet, head_size=16", "attention"]
    sizes = [row["parameters"] for row in rows]
    assert max(sizes) < 1.03 * min(sizes) and any(row["matched"] for row in rows)
    (panel,) = probe_figures.panels(rows, "state")
    # DeltaNet has its matrices and three tokens of input, attention 8 keys and values, and each MLP one token.
    assert figures.band(panel.groups["deltanet"])[0].tolist() == [4 * (16 * size + 3 * 48 + 16) for size in (4, 16)]
    assert figures.band(panel.groups["attention"])[0] == pytest.approx([4 * (2 * 8 * 16 + 16)], abs=4)
    assert "State (bytes)" in (tmp_path / "state.svg").read_text()


@pytest.mark.slow
def test_a_folder_of_an_earlier_release_goes_on_with_its_own_settings(tmp_path):
    recipe = probe_defaults("parity", published=False, is_fair=False).recipe
    settings = TINY | {"model.mixers": "mamba2", "data.tokenizer": "ids:2"}
    settings |= {"model.mixer_options": {"state_size": 32, "head_size": 16}, "model.context": 1024}
    run = tmp_path / "parity-mamba2-seed0-rate0.01"
    ssmjax.train(recipe, settings=settings, out=run)
    stored = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(stored | {"release": 2}))
    tiny(tmp_path, {"steps": 6}, mixers=["mamba2"], rates=[], lengths=[8])
    trained = ssmjax.load(run)
    assert list(tmp_path.iterdir()) == [run] and trained.progress.step == 6
    assert trained.model.without_mlp == ("mamba2",)
