"""A GPT's weights under the names, and with the axes, that other programs give them."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ssmjax import arrays
from ssmjax.convert.checks import checked_tensors
from ssmjax.errors import UserError
from ssmjax.formats.tensors import Tensors
from ssmjax.models.gpt import GPT

# Our name and PyTorch's, in the order of a flat file. The rows of _BLOCK repeat for each block.
_FIRST = (
    ("embedding.tokens", "token_emb.weight"),
    ("embedding.positions", "pos_emb.weight"),
)
_BLOCK_PREFIXES = ("block_{}.", "blocks.layers.{}.")
_BLOCK = (
    ("attention_norm.gain", "norm1.weight"),
    ("attention_norm.bias", "norm1.bias"),
    ("qkv.weight", "self_attn.in_proj_weight"),
    ("qkv.bias", "self_attn.in_proj_bias"),
    ("attention_output.weight", "self_attn.out_proj.weight"),
    ("attention_output.bias", "self_attn.out_proj.bias"),
    ("mlp_norm.gain", "norm2.weight"),
    ("mlp_norm.bias", "norm2.bias"),
    ("up.weight", "linear1.weight"),
    ("up.bias", "linear1.bias"),
    ("down.weight", "linear2.weight"),
    ("down.bias", "linear2.bias"),
)
_LAST = (
    ("head.norm.gain", "ln_f.weight"),
    ("head.norm.bias", "ln_f.bias"),
    ("head.weight", "head.weight"),
    ("head.bias", "head.bias"),
)
_WRAPPERS = re.compile(r"^((module|_orig_mod|model|language_model|transformer|backbone)\.)+")
_MASK = re.compile(r"(.+\.)?(attn\.(masked_)?bias|\w*mask)")


@dataclass(frozen=True)
class Naming:
    column: int
    transposed: tuple[str, ...]  # the endings of our names for the matrices that it keeps as [out, in]

    def names(self, depth: int) -> dict[str, str]:
        """Its name for each of ours that a GPT can have."""
        blocks = [
            tuple(prefix.format(n) + name for prefix, name in zip(_BLOCK_PREFIXES, row, strict=True))
            for n in range(depth)
            for row in _BLOCK
        ]
        return {row[0]: row[self.column] for row in (*_FIRST, *blocks, *_LAST)}

    def shapes(self, model: GPT) -> dict[str, tuple[int, ...]]:
        plan = arrays.flatten(model.plan())
        return {
            theirs: plan[ours].shape[::-1] if ours.endswith(self.transposed) else plan[ours].shape
            for ours, theirs in self.names(model.depth).items()
            if ours in plan
        }

    def write(self, model: GPT, params: arrays.Params) -> Tensors:
        """`model` may have biases or a head that `params` lack. They get the values that change nothing."""
        weights, names = arrays.flatten(params), self.names(model.depth)
        for name, parameter in arrays.flatten(model.plan()).items():
            if name not in weights:
                weights[name] = _stand_in(name, parameter.shape, weights)
        return {theirs: self._turn(ours, weights[ours]) for ours, theirs in names.items() if ours in weights}

    def read(self, model: GPT, tensors: Tensors, file: Path) -> arrays.Params:
        """The model's weights. The file may also hold what `write` adds for a fuller model."""
        fullest = dataclasses.replace(model, norm_bias=True, linear_bias=True, head_bias=True, tied=False)
        names, needed = self.names(model.depth), self.shapes(model)
        spare = {name: shape for name, shape in self.shapes(fullest).items() if name in tensors.keys() - needed.keys()}
        tensors = checked_tensors(tensors, needed | spare, file)
        weights = {ours: self._turn(ours, tensors[theirs]) for ours, theirs in names.items() if theirs in tensors}
        for name in [ours for ours, theirs in names.items() if theirs in spare]:
            if not np.array_equal(found := weights.pop(name), _stand_in(name, found.shape, weights)):
                what = "differs from the token table" if name == "head.weight" else "is not zero"
                raise UserError(
                    f"{file}: the tensor {names[name]} {what}, but the model has no such weight of its own. "
                    "Correct tied, norm_bias, linear_bias or head_bias in its configuration."
                )
        return arrays.unflatten({name: np.ascontiguousarray(weight) for name, weight in weights.items()})

    def is_tied(self, tensors: Tensors) -> bool:
        """Whether the head is absent, or a copy of the token table."""
        names = self.names(0)
        head = tensors.get(names["head.weight"])
        return head is None or np.array_equal(head, tensors.get(names["embedding.tokens"], ()))

    def _turn(self, name: str, weight: np.ndarray) -> np.ndarray:
        return weight.T if name.endswith(self.transposed) else weight


FLAT = Naming(0, transposed=())
PYTORCH = Naming(1, transposed=(".weight",))


def _stand_in(name: str, shape: tuple[int, ...], weights: Tensors) -> np.ndarray:
    return weights["embedding.tokens"].T if name == "head.weight" else np.zeros(shape, np.float32)


def unwrapped_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def unwrap(tensors: Tensors, file: Path) -> Tensors:
    """Without attention masks, and without the prefixes that wrappers such as torch.compile add."""
    plain: Tensors = {}
    for name in (name for name in tensors if not _MASK.fullmatch(name)):
        if (short := unwrapped_name(name)) in plain:
            raise UserError(f"{file} holds the tensor {short} under two prefixes. Save one model to a file.")
        plain[short] = tensors[name]
    return plain
