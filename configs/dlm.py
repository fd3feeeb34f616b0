"""The four-stage DLM, small enough to train in about a minute on a laptop."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    def stage(name: str, steps: int, /, **optimizer: str | float) -> dict:
        return {
            "name": name,
            "objective": name,
            "train": [name],
            "steps": steps,
            "batch_size": 16,
            "seq_len": 64,
            "optimizer": {"clip": 1.0, **optimizer},
            "schedule": {"name": "wsd", "warmup_steps": 10, "decay_fraction": 0.6},
        }

    config = ConfigDict()
    config.model = {"name": "dlm", "width": 128, "rank": 64, "valve": "channel"}
    config.data = {"tokenizer": "byte"}
    config.stages = [
        stage("manifold", 300, name="adam", learning_rate=0.01),
        stage("base", 2000, name="muon", learning_rate=0.02, adam_learning_rate=0.01, weight_decay=0.02),
        stage("latent", 600, name="muon", learning_rate=0.02, adam_learning_rate=0.01),
        stage("adapter", 600, name="adam", learning_rate=0.003),
    ]
    return config
