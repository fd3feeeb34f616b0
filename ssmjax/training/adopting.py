"""The old name of `warm_start`."""

from ssmjax.training.warm_start import warm_start as adopt

__all__ = ["adopt"]
