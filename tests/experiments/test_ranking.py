"""The rule that ranks groups, on made-up scores, and the tables that show it."""

import math
import random
import shutil
import subprocess

import pytest
from scipy import stats

from ssmjax.errors import UserError
from ssmjax.experiments import tables, typesetting
from ssmjax.runs import ranking, scores


def runs(group, *values, term="next_token", **facts):
    same = dict.fromkeys(tables.SCORES) | {"group": group, "main_score": term}
    return [same | {"terms": {term: value}, "loss": value} | facts for value in values]


def verdicts(rows, by=None):
    ranking.rank(rows, by)
    return {row["group"]: row["verdict"] for row in sorted(rows, key=ranking.order)}


def test_the_interval_is_welchs_and_is_widened_for_every_pair():
    first, second = [2.0, 2.1, 2.05], [2.5, 2.8, 2.6]
    for others, confidence in [([], 0.95), (runs("c", 3, 4, 5) + runs("d", 3, 4, 6), 1 - 0.05 / 6)]:
        rows = runs("b", *second) + runs("a", *first) + others
        ranking.rank(rows)
        expected = stats.ttest_ind(second, first, equal_var=False).confidence_interval(confidence)
        assert (rows[0]["difference_low"], rows[0]["difference_high"]) == pytest.approx(tuple(expected))
        assert rows[0]["verdict"] == ("worse" if expected.low > 0 else "tie")


def share_called_worse(means, seeds, spreads=None, shared=0.0, tries=400):
    """Of simulated sweeps. `shared` is the deviation of what one seed adds to every group."""
    chance = random.Random(0)
    count = 0
    for _ in range(tries):
        luck = [chance.gauss(10, shared) for _ in range(seeds)]
        rows = []
        for group, (mean, spread) in enumerate(zip(means, spreads or [1] * len(means), strict=True)):
            rows += runs(group, *(chance.gauss(mean + it, spread) for it in luck))
        count += "worse" in verdicts(rows).values()
    return count / tries


@pytest.mark.parametrize(
    ("groups", "seeds", "options"),
    [(2, 2, {}), (2, 3, {}), (2, 10, {}), (6, 3, {}), (2, 3, {"shared": 2}), (3, 3, {"spreads": [1, 2, 5]})],
)
def test_equal_models_are_told_apart_in_about_one_sweep_of_twenty_or_fewer(groups, seeds, options):
    assert share_called_worse([0] * groups, seeds, **options) < 0.075  # 5%, and the simulation's own error


def test_a_real_difference_is_found():
    assert share_called_worse([0, 4], seeds=3) > 0.85
    assert share_called_worse([0, 2.5], seeds=5) > 0.85


def test_one_seed_wins_nothing_and_equal_scores_tie():
    rows = runs("worse", 4.6) + runs("better", 3.3)
    assert ranking.rank(rows) == ["seeds"] and rows[0]["difference_low"] is None
    assert list(verdicts(rows).items()) == [("better", "undecided"), ("worse", "undecided")]
    assert verdicts(runs("a", 2.5) + runs("copy", 2.5)) == {"a": "tie", "copy": "tie"}
    assert verdicts(runs("a", 1, 1.01, 1.02) + runs("b", 5))["b"] == "undecided"
    assert verdicts(runs("a", 1, 1.01, 1.02) + runs("b", 5, 5.01, 5.02)) == {"a": "best", "b": "worse"}


def test_a_higher_accuracy_is_better_but_not_within_its_tests_own_noise():
    given = {"low": 0.5, "close": 0.999, "high": 1.0}
    rows = [row for name, it in given.items() for row in runs(name, it, it, it, term="accuracy", noise=0.002)]
    assert list(verdicts(rows).items()) == [("high", "tie"), ("close", "tie"), ("low", "worse")]
    assert ranking.cost(rows[-1]) < ranking.cost(rows[0])


def test_tokenizers_are_compared_in_bits_per_byte():
    text = "".join(random.Random(0).choices("abc ", k=2000))
    rows = runs("bytes", 1.5, tokenizer="a", bytes_per_token=1, held_out=scores.fingerprint(text))
    rows += runs("words", 4.0, tokenizer="b", bytes_per_token=4, held_out=scores.fingerprint(text[20:]))
    assert ranking.rank(rows) == ["cuts", "seeds"]
    assert (rows[1]["rank"], rows[1]["ranked_by"]) == (1, "bits_per_byte")
    assert rows[0]["difference"] == pytest.approx(0.5 / math.log(2))


@pytest.mark.parametrize(
    ("first", "second", "caveat"),
    [
        ({}, {"term": "reply"}, "terms"),
        ({"term": "loss", "objective": "mine"}, {"term": "loss", "objective": "yours"}, "terms"),
        ({"held_out": scores.fingerprint("one")}, {"held_out": scores.fingerprint("two")}, "texts"),
        ({"held_out": scores.fingerprint("a" * 900)}, {"held_out": scores.fingerprint("a" * 300)}, "texts"),
        ({"tokenizer": "a"}, {"tokenizer": "b"}, "tokenizers"),
    ],
)
def test_scores_that_do_not_compare_are_ranked_apart(first, second, caveat):
    rows = runs("a", 1, 1.1, **first) + runs("b", 9, 9.1, **second)
    assert tables.add_statistics(rows, bool) == [caveat]
    assert [(row["league"], row["rank"], row["verdict"]) for row in rows[1:3]] == [(1, 1, None), (2, 1, None)]
    assert [[line[0] for line in it.lines[1:]] for it in tables.of_groups(rows)] == [["a"], ["b"], ["a", "b"]]


@pytest.mark.parametrize("unlucky", [runs("lucky", math.nan), runs("lucky", None, diverged=True)])
def test_a_group_with_a_seed_that_diverged_is_not_ranked(unlucky):
    rows = runs("lucky", 0.1, 0.2) + unlucky + runs("a", 1, 1.1) + runs("b", 1, 1.2)
    assert tables.add_statistics(rows, lambda row: not row.get("diverged")) == ["missing"]
    assert [line[-1] for line in tables.of_groups(rows)[0].lines[1:]] == ["tie", "tie", "not ranked"]


def test_the_recall_slice_is_a_column_and_can_be_ranked_by():
    rows = runs("a", 1, terms={"next_token": 1, "recall_slice": 0.75}) + runs(
        "b", 2, terms={"next_token": 2, "recall_slice": 0.25}
    )
    for by, best in [(None, ("a", "0.7500")), ("recall_slice", ("b", "0.2500"))]:
        tables.add_statistics(rows, bool, by)
        headings, first, _ = tables.of_groups(rows)[0].lines
        assert (first[0], first[headings.index("recall_slice")]) == best
    with pytest.raises(UserError, match="Did you mean 'recall_slice'"):
        ranking.rank(rows, "recall")


NAMES = ["[a]*", "*b", r"#$%&_{}~^\<>|\"'`", r"\input{x}}", "a--b,,c  !`", "é ð «ß» α 漢 😀", "a\nb\0\udc80", "^^5cbye"]


def typeset_names():
    rows = [row for place, name in enumerate(NAMES) for row in runs(name, place, place + 0.5)]
    tables.add_statistics(rows, bool)
    return typesetting.as_latex(tables.of_groups(rows))


def test_latex_keeps_names_as_text():
    lines = typeset_names().decode().splitlines()
    cells = [line.split(" & ")[0] for line in lines if " & 2 & " in line]
    assert len(cells) == len(NAMES)
    assert cells[:2] == ["{[}a]{*}", "{*}b"]
    assert cells[2].startswith(r"\#\$\%\&\_\{\}\textasciitilde{}\textasciicircum{}\textbackslash{}\textless{}")
    assert cells[3] == r"\textbackslash{}input\{x\}\}"
    assert cells[4].startswith("a-{}-b,{},c {} !")
    assert r"\ssmjaxchar{漢}{6F22}" in cells[5]
    assert cells[6] == "a{[}U+000A]b{[}U+0000]{[}U+DC80]"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("main", ["table", "paper"])
def test_latex_compiles_alone_and_within_a_paper(tmp_path, main):
    (tmp_path / "table.tex").write_bytes(typeset_names())
    paper = r"\documentclass{article}\begin{document}\begin{table}\input{table}\end{table}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", main]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0 and (tmp_path / f"{main}.pdf").exists(), done.stdout.decode(errors="replace")
