"""Using a trained model: loading, sampling and scoring."""
