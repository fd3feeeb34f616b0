"""The DLM with the Elixir notebook's sizes and settings."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    def stage(name: str, steps: int, optimizer: str) -> dict:
        return {
            "name": name,
            "objective": name,
            "train": [name],
            "steps": steps,
            "batch_size": 32,
            "seq_len": 128,
            "order": "blocks",
            "optimizer": {"name": optimizer, "learning_rate": 3e-4},
        }

    config = ConfigDict()
    # The notebook never states its rank or its valve. Imported weights bring their own.
    config.model = {"name": "dlm", "width": 512, "rank": 64, "valve": "scalar"}
    config.data = {"tokenizer": "ascii", "validation_fraction": 0.0}
    config.precision = "fp32"
    config.save = {"every_steps": 1000}
    config.evaluation = {"every_steps": 1000}
    config.stages = [
        stage("manifold", 25_000, "adam"),
        stage("base", 41_000, "muon"),
        stage("latent", 16_000, "adam"),
        stage("adapter", 14_000, "adam"),
    ]
    return config
