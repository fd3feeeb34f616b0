"""The DLM: a manifold, a base, a latent predictor and an adapter. Weights keep the notebook's names."""
