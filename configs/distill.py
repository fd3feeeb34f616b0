"""Turns the transformer of --teacher into a mostly recurrent model, in 30 minutes unless you give a --budget."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    def stage(name: str, steps: int, matrix_rate: float, other_rate: float, **more: object) -> dict:
        # The rate of the hidden matrices is a share of their size in the teacher.
        rates = {"learning_rate": matrix_rate, "adam_learning_rate": other_rate}
        return {
            "name": name,
            "objective": f"match_{name}",
            "train": ["new"],  # the weights that the teacher lacks
            "steps": steps,
            "most_epochs": 4,
            "batch_size": 1,
            "seq_len": 1024,
            "optimizer": {"name": "adam", "beta1": 0.8, "beta2": 0.95, "clip": 1.0, **rates},
            "schedule": {"name": "wsd", "warmup_steps": 4, "decay_fraction": 0.7},
            **more,
        }

    config = ConfigDict()
    config.model = {}
    config.swap = "window_state"
    config.budget = "30m"
    config.samples = {"tokens": 0}
    config.stages = [
        stage("blocks", 200, 0.035, 0.02, evaluated_batches=0),
        stage("logits", 300, 0.002, 0.003, adapt=["block_*.mixer"], adapter_rank=8, evaluated_batches=4),
    ]
    return config
