from pathlib import Path

import pytest

from ssmjax.errors import UserError
from ssmjax.formats.splits import assign

KINDS = {"jsonl": "json", "json": "json", "parquet": "parquet", "arrow": "arrow", "csv": "csv", "bin": "ids"}


def kinds(names):
    return {Path(it): KINDS.get(it.removesuffix(".gz").rpartition(".")[2], "text") for it in names}


@pytest.mark.parametrize(
    ("train", "validation", "left_out"),
    [
        (
            "data/train-00000-of-00002-ab.parquet data/train-00001-of-00002-cd.parquet",
            "data/validation-0.parquet",
            "README.md",
        ),
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", "c4.py LICENSE"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("TinyStories-train.txt", "TinyStories-valid.txt", "README.md prompts.yaml"),
        ("train/pos/1.txt train/neg/test.txt", "", "test/pos/1.txt README imdb.vocab"),
        ("train/data-0.arrow", "dev/data-0.arrow", "train/state.json train/cache-12ab.arrow dataset_dict.json"),
        ("data/train_sft-0.parquet", "", "data/test_sft-0.parquet"),
        ("Train.csv", "", "Test.csv sample_submission.csv"),
        ("corpus.jsonl", "", "README.md test.jsonl"),
        ("train_data.txt", "val_data.txt", "test_data.txt"),
        ("drugsComTrain_raw.csv", "", "drugsComTest_raw.csv"),
        ("trainset.csv", "", "testset.csv"),
        ("20news-bydate-train/a/1 20news-bydate-train/b/2", "", "20news-bydate-test/a/3"),
        ("train-data/1.txt", "", "test-data/1.txt"),
        # Folders of ordinary texts
        ("cooking.jsonl travel.jsonl dog-training.jsonl", "", ""),
        ("a.py b.py c.py", "", "tests/test_data.csv"),
        ("README.md notes.md", "", ""),
        ("training.md testing.md install.md", "", ""),
        ("training.md testing.md", "", ""),
        ("training/intro.md testing/intro.md index.md", "", ""),
        ("training_tips.jsonl recipes.jsonl notes.txt", "", ""),
        ("training_tips.jsonl notes.txt", "", ""),
        ("cooking.jsonl testing_tips.jsonl dev_diary.jsonl", "", ""),
        ("ghost-train.jsonl acid-test.jsonl", "", ""),
        ("license-plates.csv changelog.jsonl cars.csv", "", ""),
        ("the-ghost-train.txt the-acid-test.txt dev-diary.txt emma.txt", "", ""),
        ("train.py test.py model.py train/loop.py test/test_loop.py README.md", "", ""),
    ],
)
def test_splits(train, validation, left_out):
    groups = {"train": train.split(), "validation": validation.split(), "left out": left_out.split()}
    names = [name for group in groups.values() for name in group]
    found = assign(kinds(names))
    assert {str(path): split if split in groups else "left out" for path, split in found.items()} == {
        name: split for split, group in groups.items() for name in group
    }


@pytest.mark.parametrize(
    ("names", "trusted"),
    [
        ("train.jsonl extra.jsonl", "train other"),
        ("train.txt test.txt notes.txt", "train test other"),
        ("training.txt testing.txt", "train test"),
        ("train_en.jsonl test_en.jsonl", "train test"),
    ],
)
def test_a_folder_that_could_be_read_in_two_ways_is_refused_unless_names_are_trusted(names, trusted):
    with pytest.raises(UserError, match=r"keep_splits=false.*keep_splits=true"):
        assign(kinds(names.split()))
    assert list(assign(kinds(names.split()), trusts_names=True).values()) == trusted.split()
