"""Looks inside traced programs."""

from jax.extend.core import jaxprs_in_params


def equations(jaxpr, primitive):
    """Every use of `primitive`, at any depth."""
    found = []
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        found += [equation] if equation.primitive.name == primitive else []
        found += [it for inner in jaxprs_in_params(equation.params) for it in equations(inner, primitive)]
    return found
