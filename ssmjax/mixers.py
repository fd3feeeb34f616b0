"""What a mixer is written with. The built-in mixers import nothing else that is private, so any of them can be copied.

docs/extending.md describes each name.
"""

from ssmjax.arrays import State
from ssmjax.models.layers import rms_norm, sigmoid, silu, unit
from ssmjax.models.mixers.base import Host, Mixer, Stream
from ssmjax.models.mixers.matrix import MatrixMixer
from ssmjax.models.parameters import constant, log_uniform, normal, taps
from ssmjax.ops.attention import Found, Span, attend, attend_in_part, combine
from ssmjax.ops.key_cache import Heads, Seen, empty_cache, leaving, look_back
from ssmjax.ops.products import scaled, stored
from ssmjax.ops.recurrences import vector_recurrence
from ssmjax.settings.validation import Count, Fraction, Natural, NonNegative, Positive

__all__ = [
    "Count",
    "Found",
    "Fraction",
    "Heads",
    "Host",
    "MatrixMixer",
    "Mixer",
    "Natural",
    "NonNegative",
    "Positive",
    "Seen",
    "Span",
    "State",
    "Stream",
    "attend",
    "attend_in_part",
    "combine",
    "constant",
    "empty_cache",
    "leaving",
    "log_uniform",
    "look_back",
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
