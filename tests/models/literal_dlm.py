"""The notebook's equations, one position at a time. It shares no code with the model that the tests hold to it."""

import jax
import jax.numpy as jnp


def unit(x):
    return x / (jnp.linalg.norm(x, axis=-1, keepdims=True) + 1e-6)


def exclusive(h, a, b):
    return a * h + b - (b * h).sum(-1, keepdims=True) / ((h * h).sum(-1, keepdims=True) + 1e-6) * h


def tanh_pair(x, u, v):
    return jnp.tanh(x @ u) @ v


def softplus_pair(x, u, v):
    return jax.nn.softplus(x @ u) @ v


def base_cell(base, state, x):
    delta = jnp.maximum(jax.nn.softplus(tanh_pair(x, base["du"], base["dv"]) - 3), 0.01)
    return exclusive(state, jnp.exp(-delta * jnp.abs(base["a"])), tanh_pair(x, base["bu"], base["bv"]))


def base_probes(base, state):
    z = tanh_pair(state, base["cu"], base["cv"])
    return z @ base["vw"] + base["vb"], z @ base["rw"] + base["rb"]


def latent_cell(latent, state, x, one_back, two_back):
    mixed = x + softplus_pair(two_back, latent["mu1"], latent["mv1"])
    mixed += softplus_pair(one_back, latent["mu2"], latent["mv2"])
    delta = jnp.clip(jax.nn.softplus(mixed @ latent["vw"] + latent["vb"] - 3), 0.01, 1)
    drive = delta * softplus_pair(mixed, latent["bu"], latent["bv"])
    return exclusive(state, jnp.exp(-delta * jnp.abs(latent["a"])), drive)


def latent_output(latent, state, x):
    return softplus_pair(state, latent["cu"], latent["cv"]) + softplus_pair(x, latent["du"], latent["dv"])


def predict(latent, state):
    return state @ latent["out_w"] + latent["out_b"]


def adapt(adapter, prediction):
    return prediction + jnp.tanh(prediction @ adapter["w1"] + adapter["b1"]) @ adapter["w2"] + adapter["b2"]
