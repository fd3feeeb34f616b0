"""Fine-tunes the model of --init-from to choose among a context's continuations."""


def get_config() -> dict:
    optimizer = {"name": "adamw", "learning_rate": 1e-4, "beta2": 0.99, "clip": 1.0}
    schedule = {"name": "cosine", "warmup_steps": 100, "final_factor": 0.1}
    size = {"epochs": 2, "most_epochs": 3, "batch_size": 4}
    return {
        "model": {},
        "evaluation": {"every_steps": 250},
        "samples": {"tokens": 0},
        "stages": [
            {"name": "decisions", "objective": "decisions", **size, "optimizer": optimizer, "schedule": schedule}
        ],
    }
