"""What a mixer is written with. The built-in mixers import nothing else that is private, so any of them can be copied.

docs/extending.md describes each name.
"""

from ssmjax.arrays import State
from ssmjax.models.layers import rms_norm, sigmoid, silu, unit
from ssmjax.models.mixers.base import Host, Mixer, Stream
from ssmjax.models.mixers.matrix import MatrixMixer
from ssmjax.models.parameters import constant, log_uniform, normal, taps
from ssmjax.ops.attention import Span, attend
from ssmjax.ops.products import scaled, stored
from ssmjax.ops.recurrences import vector_recurrence
from ssmjax.settings.validation import Count, Natural, Positive

__all__ = [
    "Count",
    "Host",
    "MatrixMixer",
    "Mixer",
    "Natural",
    "Positive",
    "Span",
    "State",
    "Stream",
    "attend",
    "constant",
    "log_uniform",
    "normal",
    "rms_norm",
    "scaled",
    "sigmoid",
    "silu",
    "stored",
    "taps",
    "unit",
    "vector_recurrence",
]
