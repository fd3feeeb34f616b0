"""Embeddings, a list of blocks and a head. A block is a mixer and perhaps an MLP, each with a norm and a sum."""

import functools
import operator
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ssmjax.arrays import Params, Part, State
from ssmjax.errors import UserError, unknown
from ssmjax.models.contract import Activations, LanguageModel
from ssmjax.models.design import ACTIVATIONS, Design
from ssmjax.models.layers import dropout, rms_norm, scramble
from ssmjax.models.mixers.base import Mixer, Stream
from ssmjax.models.mixers.recurrent import Recurrent
from ssmjax.models.mixers.registry import MIXERS, build_mixer, read_options
from ssmjax.models.parameters import Parameter, Plan, constant, taps, with_role, zeros
from ssmjax.ops.matrix import recurrence
from ssmjax.ops.matrix.recurrence import MatrixCall
from ssmjax.ops.products import LowRank, activation_type, contract, keeping_bf16, product, scaled, stored, table_rows
from ssmjax.ops.recurrences import find_recurrence
from ssmjax.ops.scans import Cell
from ssmjax.ops.segments import Segments
from ssmjax.settings.validation import BelowOne, Count

Noise = Array | None  # two random uint32 words, or None for no dropout
Layer = tuple[Part, State, Noise]  # what one block is given
# Beside the parts, where the n-gram tables hold only some of their rows: the place of each row among those.
NGRAM_PLACES = "places"
_NGRAMS = "embedding.ngrams"


@dataclass(frozen=True, kw_only=True)
class Stack(LanguageModel):
    depth: Count
    width: Count
    heads: Count
    context: Count  # the reach of attention and of learned positions, where there are any
    mixers: tuple[str, ...]  # repeated down the stack
    mixer_options: dict[str, Any] = field(default_factory=dict, hash=False)
    without_mlp: tuple[str, ...] = ("mamba2",)  # the mixers whose blocks have no MLP
    dropout: BelowOne = 0.0
    # Like `scan`, these two belong to the run and are not stored.
    fused_attention: tuple[str, ...] = ()
    matrix_kernel: bool = False

    @property
    @abstractmethod
    def design(self) -> Design: ...

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"model.heads is {self.heads}, but it must divide the width, {self.width}.")
        object.__setattr__(self, "mixers", tuple(self.mixers))
        if not self.mixer_names():
            raise UserError("model.mixers is empty. Name at least one, such as attention.")
        object.__setattr__(self, "mixer_options", read_options(self.mixer_names(), self.mixer_options))
        self._mixers  # noqa: B018  (building them finds their mistakes)
        object.__setattr__(self, "without_mlp", tuple(map(_short_name, self.without_mlp)))
        known = {*MIXERS, *Stack.without_mlp, *map(_short_name, self.mixer_names())}
        if strangers := [name for name in self.without_mlp if name not in known]:
            raise unknown("mixer in model.without_mlp", strangers[0], sorted(known))

    def mixer_names(self) -> tuple[str, ...]:
        return self.mixers

    def block_mixers(self) -> list[str]:
        """The name of each block's mixer."""
        names = self.mixer_names()
        return [names[n % len(names)] for n in range(self.depth)]

    def built_mixers(self) -> list[Mixer]:
        return [self._mixers[name] for name in self.block_mixers()]

    def has_mlp(self, mixer: str) -> bool:
        return _short_name(mixer) not in self.without_mlp

    @functools.cached_property
    def _mixers(self) -> dict[str, Mixer]:
        """Those that the depth reaches. The others are built too, so that a mistake shows at any depth."""
        built = {name: build_mixer(name, self) for name in dict.fromkeys(self.mixer_names())}
        return {name: built[name] for name in self.mixer_names()[: self.depth]}

    def scan_width(self) -> int | None:
        return self.width // self.heads if self._scan_cells() else None

    def _scan_cells(self) -> list[Cell]:
        recurrences = [find_recurrence(it.recurrence) for it in self._mixers.values() if isinstance(it, Recurrent)]
        return [it.cell for it in recurrences if it.has_kernel]

    def matrix_calls(self) -> list[MatrixCall]:
        """Each kind of call that its mixers make to `matrix_recurrence`."""
        return list(dict.fromkeys(call for mixer in self._mixers.values() for call in mixer.matrix_calls()))

    def context_limit(self) -> int | None:
        limits = [mixer.context_limit() for mixer in self._mixers.values()]
        return min(filter(None, [*limits, self.context if self.design.learned_positions else None]), default=None)

    def is_limited_by_context(self) -> bool:
        return self.context_limit() == self.context

    def plan(self) -> Plan:
        design, width, vocabulary = self.design, self.width, self.vocabulary_size
        embedding = {"tokens": Parameter((vocabulary, width), design.embedding, token_axis=0)}
        if design.learned_positions:
            embedding["positions"] = Parameter((self.context, width), design.embedding)
        if design.ngrams:
            embedding["ngrams"] = Parameter((design.ngrams * design.ngram_rows, width // design.ngrams), zeros)
        head = {}
        if design.head:
            head["weight"] = Parameter((width, vocabulary), design.head, token_axis=1)
        if design.head_bias:
            head["bias"] = Parameter((vocabulary,), zeros, token_axis=0)
        blocks = {f"block_{n}": self._block_plans[name] for n, name in enumerate(self.block_mixers())}
        head = self._norm_plan("norm") | with_role("output", head)
        return {"embedding": with_role("tables", embedding), **blocks, "head": head}

    @functools.cached_property
    def _block_plans(self) -> dict[str, Part]:
        design = self.design
        mlp: Part = {}
        if design.mlp_taps > 1:
            mlp["mlp_taps"] = taps(design.mlp_taps, self.width)
        if design.mlp_gate:
            mlp["gate"] = design.linear(self.width, design.mlp_width, False)
        mlp["up"] = design.linear(self.width, design.mlp_width, False)
        mlp["down"] = design.linear(design.mlp_width, self.width, True)
        mlp = self._norm_plan("mlp_norm") | with_role("mlp", mlp)
        return {
            name: self._norm_plan(f"{_label(it)}_norm")
            | with_role("mixer", it.plan())
            | (mlp if self.has_mlp(name) else {})
            for name, it in self._mixers.items()
        }

    def _norm_plan(self, name: str) -> Part:
        weights = {"gain": Parameter((self.width,), constant(1))} if self.design.norm_gain else {}
        weights |= {"bias": Parameter((self.width,), zeros)} if self.design.norm_bias else {}
        return {name: with_role("norms", weights)} if weights else {}

    def initial_state(self, batch_size: int) -> State:
        """Checkpoints store a carried state under these names."""
        mlp = [np.zeros((batch_size, self.width), np.float32)] * (self.design.mlp_taps - 1)
        state: State = {
            "ngrams": [np.zeros((batch_size, 1), np.uint32)] * self.design.ngrams,
            "blocks": [
                self._mixers[name].initial_state(batch_size) | ({"mlp": mlp} if self.has_mlp(name) else {})
                for name in self.block_mixers()
            ],
        }
        if self.design.learned_positions or any(mixer.needs_positions for mixer in self._mixers.values()):
            state["length"] = np.zeros(batch_size, np.int32)
        return state

    def features(
        self,
        params: Params,
        tokens: Int[Array, "batch time"],
        state: State,
        *,
        lengths: Int[Array, " batch"] | None = None,
        resets: Bool[Array, "batch time"] | None = None,
        key: Array | None = None,
    ) -> tuple[Stream, State]:
        return self._read(params, tokens, state, self._segments(tokens, state, lengths, resets), key)[:2]

    def forked_features(
        self, params: Params, tokens: Array, resets: Array, forks: Array, *, key: Array | None = None
    ) -> Stream:
        segments = Segments(tokens.shape, resets=resets, forks=forks)
        return self._read(params, tokens, self.initial_state(len(tokens)), segments, key)[0]

    def activations(self, params: Params, tokens: Int[Array, "batch time"], state: State = None) -> Activations:
        state = self.initial_state(len(tokens)) if state is None else state
        features, state, outputs = self._read(params, tokens, state, self._segments(tokens, state), None, watch=True)
        return Activations(self.logits(params, features), outputs, state["blocks"], [{} for _ in outputs])

    @jax.named_scope("logits")
    def logits(self, params: Params, features: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        if "weight" in params["head"]:  # its own, or a copy of a tied table that is held for decoding
            return self.dense(params["head"], features, rounded=False)
        table = params["embedding"]["tokens"]
        if features.size > self.width or isinstance(table, LowRank):
            return self.dense(params["head"] | {"weight": table.T}, features, rounded=False)
        # For one row, XLA would keep the transposition, and read the table more slowly through it.
        logits = contract("rw,vw->rv", features.reshape(1, -1), table, self.precision)
        return logits.reshape(*features.shape[:-1], -1) + params["head"].get("bias", 0)

    def sparse_tables(self) -> tuple[str, ...]:
        # A subclass that computes its own features may read any row.
        return (_NGRAMS,) if self.design.ngrams and type(self).features is Stack.features else ()

    def rows_read(self, tokens: Array, state: State, resets: Array | None) -> dict[str, Array]:
        return {name: self.ngram_indices(tokens, state, resets) for name in self.sparse_tables()}

    def ngram_indices(self, tokens: Array, state: State, resets: Array | None) -> Int[Array, "batch time ngrams"]:
        """The rows of the n-gram tables that `features` will read."""
        state = self.initial_state(len(tokens)) if state is None else state
        return _ngram_rows(tokens, state["ngrams"], Segments(tokens.shape, resets=resets), self.design.ngram_rows)[0]

    def dense(self, weights: Any, x: Array, rounded: bool = True) -> Array:
        """`weights` are as `design.linear` plans them. In bf16, activations are `rounded` to that."""
        weights = weights if isinstance(weights, Mapping) else {"weight": weights}
        x = product(x, weights["weight"], self.precision, rounded)
        return (x + weights["bias"]).astype(x.dtype) if "bias" in weights else x

    def _segments(
        self, tokens: Array, state: State, lengths: Array | None = None, resets: Array | None = None
    ) -> Segments:
        if lengths is None and resets is None:
            self.check_window(tokens.shape[1])
        # An initial state is a constant while tracing, so training compiles no look at an empty cache.
        earlier = state.get("length")
        fresh = isinstance(earlier, np.ndarray) and not earlier.any()
        return Segments(tokens.shape, lengths, resets, earlier=None if fresh else earlier)

    def _read(
        self, params: Params, tokens: Array, state: State, segments: Segments, key: Array | None, watch: bool = False
    ) -> tuple[Stream, State, list[Stream]]:
        """The features, the next state, and each block's output. Only `watch` promises the last of those."""
        noise = None if key is None else jax.random.key_data(key)
        x, ngrams = self._embed(params, tokens, state["ngrams"], segments, noise)
        layers, outputs = [], []
        for n, block_state in enumerate(state["blocks"]):
            noise = None if noise is None else scramble(noise + 1)
            layers.append((params[f"block_{n}"], jax.tree.map(_unstored, block_state), noise))
        runs = [functools.partial(self._block, name, segments) for name in self.block_mixers()]
        # Decoding should not copy the weights for every token.
        if self.rematerialize and tokens.shape[1] > 1 and not watch:
            x, blocks = _recomputing(runs[: len(self.mixer_names())], x, layers)
        else:
            blocks = []
            for n, (run, layer) in enumerate(zip(runs, layers, strict=True)):
                with jax.named_scope(f"block_{n}"):
                    x, block_state = run(x, layer)
                blocks.append(block_state)
                outputs.append(x.astype(jnp.float32))
        onward = {"ngrams": ngrams, "blocks": blocks} | ({"length": segments.total} if "length" in state else {})
        with jax.named_scope("logits"):
            return self._normalize(params["head"].get("norm"), x.astype(jnp.float32)), onward, outputs

    @jax.named_scope("embedding")
    def _embed(
        self, params: Params, tokens: Array, state: State, segments: Segments, noise: Noise
    ) -> tuple[Stream, State]:
        design, tables = self.design, params["embedding"]
        x = table_rows(tables["tokens"], tokens)
        if design.learned_positions:
            positions = jnp.arange(tokens.shape[1]) if segments.is_plain else segments.positions
            # A position past the context gets NaN, where indexing would quietly repeat the last one.
            x += jnp.take(tables["positions"], positions, axis=0, mode="fill")
        if design.ngrams:
            rows, state = _ngram_rows(tokens, state, segments, design.ngram_rows)
            rows = params[NGRAM_PLACES]["ngrams"][rows] if NGRAM_PLACES in params else rows
            # Whole rows are dropped, as those of an n-gram that training never saw will be missing.
            kept = self._dropout(jnp.ones((*rows.shape, 1)), design.ngram_dropout, noise)
            x += (table_rows(tables["ngrams"], rows) * kept).reshape(x.shape)  # each order fills a share of the width
        x = self._dropout(x, design.embedding_dropout, noise)
        return x.astype(activation_type(self.precision)), state

    # Jitted so that each kind of block is traced and differentiated once, however deep the stack.
    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _block(self, name: str, segments: Segments, x: Stream, layer: Layer) -> tuple[Stream, State]:
        (weights, state, noise), mixer, design = layer, self._mixers[name], self.design

        def mix(x: Stream) -> Any:
            own = {key: value for key, value in state.items() if key != "mlp"}
            keys = {} if noise is None else {"dropout": jax.random.wrap_key_data(noise, impl="threefry2x32")}
            form: recurrence.Form = "kernel" if self.matrix_kernel else "chunked"
            with recurrence.defaults(recurrence.Defaults(form, self.precision)):
                return mixer.apply({"params": weights}, x, own, segments, rngs=keys)

        @jax.named_scope("mlp")
        def mlp(x: Stream) -> tuple[Stream, State]:
            x, history = segments.convolve(x, state["mlp"], weights["mlp_taps"]) if design.mlp_taps > 1 else (x, [])
            activation, hidden = ACTIVATIONS[design.activation], self.dense(weights["up"], x)
            hidden = activation(self.dense(weights["gate"], x)) * hidden if design.mlp_gate else activation(hidden)
            return self.dense(weights["down"], hidden), {"mlp": history}

        def residual(label: str, sublayer: Callable, x: Stream, noise: Noise) -> tuple[Stream, State]:
            normalize = jax.named_scope(label)(functools.partial(self._normalize, weights.get(f"{label}_norm")))
            y, onward = sublayer(x if design.post_norm else normalize(x))
            with jax.named_scope(label):
                x = stored(x + self._dropout(y, self.dropout, noise))
            return normalize(x) if design.post_norm else x, onward

        is_lean = self.matrix_kernel and x.dtype == jnp.bfloat16 and mixer.matrix_calls()
        x, of_mixer = residual(_label(mixer), keeping_bf16(mix) if is_lean else mix, x, noise)
        if not self.has_mlp(name):
            return x, of_mixer
        x, of_mlp = residual("mlp", mlp, x, None if noise is None else ~noise)
        return x, of_mixer | of_mlp

    def _normalize(self, weights: Any, x: Stream) -> Stream:
        design, y = self.design, x.astype(jnp.float32)
        y = rms_norm(y - y.mean(axis=-1, keepdims=True) if design.norm_centres else y, design.norm_epsilon)
        y = scaled(y, weights["gain"]) if design.norm_gain else y
        return (y + weights["bias"] if design.norm_bias else y).astype(x.dtype)

    def _dropout(self, x: Array, rate: float, noise: Noise) -> Array:
        return dropout(x, rate, noise, self.design.noise_by_time)


def _unstored(x: Any) -> Any:
    """A fresh state is one number, broadcast. As a NumPy constant, the program would hold and read all of it."""
    is_uniform = isinstance(x, np.ndarray) and x.size > 0 and not any(x.strides)
    return jnp.full(x.shape, x.flat[0]) if is_uniform else x


def _short_name(mixer: str) -> str:
    """NAME of FILE.py:NAME, which stays the same when a run stores its own copy of the file."""
    return mixer.rpartition(":")[2]


def _label(mixer: Mixer) -> str:
    """It names the mixer's norm among the weights, and its phase in a profile."""
    return mixer.name or "mixer"


def _ngram_rows(tokens: Array, state: State, segments: Segments, size: int) -> tuple[Array, State]:
    """For each token, the rows of the n-grams that it ends: one in each of the tables, which lie end to end."""
    hashes, onward = [tokens[..., None].astype(jnp.uint32) + 1], []
    for before in state:
        shorter, last = segments.delay(hashes[-1], before)
        hashes.append(scramble(scramble(shorter) + hashes[0]))
        onward.append(last)
    return (jnp.concatenate(hashes[1:], axis=-1) % size).astype(int) + size * np.arange(len(state)), onward


@jax.named_scope("blocks")
def _recomputing(pattern: Sequence[Callable], x: Stream, layers: list[Layer]) -> tuple[Stream, list[State]]:
    """Run the blocks so that the backward pass computes each again. `pattern` is the blocks that repeat.

    The repeats are a loop: unrolled, XLA's CPU compiler merges the recomputation away and saves nothing.
    """
    period = len(pattern)

    def repeat(x: Stream, group: list[Layer]) -> tuple[Stream, list[State]]:
        states = []
        for run, layer in zip(pattern, group, strict=False):
            x, state = jax.checkpoint(run, prevent_cse=period > 1)(x, layer)
            states.append(state)
        return x, states

    groups = [layers[start : start + period] for start in range(0, len(layers) - period + 1, period)]
    x, stacked = jax.lax.scan(repeat, x, jax.tree.map(lambda *each: jnp.stack(each), *groups))
    states = [state for n in range(len(groups)) for state in jax.tree.map(operator.itemgetter(n), stacked)]
    x, rest = repeat(x, layers[len(states) :])
    return x, states + rest
