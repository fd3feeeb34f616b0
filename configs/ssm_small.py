"""A two-block stacked SSM for about a megabyte of text and a minute on a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    optimizer = {"name": "muon", "learning_rate": 0.02, "weight_decay": 0.35, "clip": 1.0, "decay_steps": 653}
    # Decay and a large epsilon keep the n-gram tables from memorising n-grams that occur once or twice.
    optimizer |= {"adam_learning_rate": 0.025, "adam_weight_decay": 0.4, "epsilon": 3e-5, "beta2": 0.99}
    # A row's momentum would wait for its next use, and be stale by then.
    optimizer |= {"sparse_tables": True, "beta1": 0.0}
    schedule = {"name": "wsd", "warmup_steps": 10, "decay_fraction": 0.9}
    size = {"steps": 653, "batch_size": 12, "seq_len": 256}  # two passes over a million tokens
    config = ConfigDict()
    config.model = {"name": "ssm", "depth": 2, "expansion": 1, "ngrams": 4, "ngram_rows": 32768, "ngram_dropout": 0.1}
    config.stages = [{"name": "pretrain", **size, "optimizer": optimizer, "schedule": schedule}]
    return config
