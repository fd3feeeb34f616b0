"""A one-block stacked SSM that trains in seconds on a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    optimizer = {"name": "muon", "learning_rate": 0.03, "clip": 1.0}
    optimizer |= {"adam_learning_rate": 0.04, "epsilon": 3e-5, "beta1": 0.0, "beta2": 0.99, "sparse_tables": True}
    schedule = {"name": "wsd", "warmup_steps": 5, "decay_fraction": 0.7}
    size = {"steps": 300, "batch_size": 16, "seq_len": 64}
    config = ConfigDict()
    config.model = {"name": "ssm", "depth": 1, "expansion": 1, "ngrams": 4, "ngram_rows": 16384}
    config.stages = [{"name": "pretrain", **size, "optimizer": optimizer, "schedule": schedule}]
    return config
