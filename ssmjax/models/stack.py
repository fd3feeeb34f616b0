"""Embeddings, a list of blocks and a head."""

import functools
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ssmjax.arrays import Params, State
from ssmjax.errors import UserError, unknown
from ssmjax.models.block import Block, Layer, Sown, recomputing
from ssmjax.models.caches import fresh_state, grown, room_for
from ssmjax.models.contract import Activations, LanguageModel
from ssmjax.models.design import Design
from ssmjax.models.embedding import Embedding
from ssmjax.models.layers import Noise, dense, scramble
from ssmjax.models.mixers.base import Host, Mixer, Stream
from ssmjax.models.mixers.options import read_options
from ssmjax.models.mixers.registry import MIXERS, build_mixer, short_name
from ssmjax.models.parameters import Parameter, Plan, with_role, zeros
from ssmjax.models.user_code import blaming_code
from ssmjax.ops.defaults import Defaults
from ssmjax.ops.products import Stored, activation_type, contract
from ssmjax.ops.segments import Segments
from ssmjax.settings.validation import BelowOne, Count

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

    takes_stored_weights = True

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
        object.__setattr__(self, "without_mlp", tuple(map(short_name, self.without_mlp)))
        labels = [block.mixer.label for block in self._blocks.values()]  # building them finds their mistakes
        known = {*MIXERS, *labels, *map(short_name, self.mixer_names())}
        if strangers := [name for name in self.without_mlp if name not in known]:
            raise unknown("mixer in model.without_mlp", strangers[0], sorted(known))

    @property
    def host(self) -> Host:
        return Host(
            width=self.width,
            heads=self.heads,
            depth=self.depth,
            context=self.context,
            precision=self.precision,
            learned_positions=self.design.learned_positions,
            norm_epsilon=self.design.norm_epsilon,
            linear=self.design.linear,
        )

    def mixer_names(self) -> tuple[str, ...]:
        return self.mixers

    def block_mixers(self) -> list[str]:
        """The name of each block's mixer."""
        names = self.mixer_names()
        return [names[n % len(names)] for n in range(self.depth)]

    def first_block_like(self, number: int) -> int:
        """The first block with the same mixer. Calls that name it in place of `number` share one compiled program."""
        return self.block_mixers().index(self._mixer_of(number))

    def built_mixers(self) -> list[Mixer]:
        return [self._blocks[name].mixer for name in self.block_mixers()]

    def has_mlp(self, mixer: str) -> bool:
        return self._blocks[mixer].has_mlp

    @functools.cached_property
    def _embedding(self) -> Embedding:
        return Embedding(self.design, self.vocabulary_size, self.width, self.context)

    @functools.cached_property
    def _blocks(self) -> dict[str, Block]:
        """One for each name, even if the depth does not reach it, so that a mistake shows at any depth."""
        return {name: self._build_block(name) for name in dict.fromkeys(self.mixer_names())}

    def _build_block(self, name: str) -> Block:
        mixer = build_mixer(name, self)
        block = Block(
            mixer=mixer,
            design=self.design,
            has_mlp={short_name(name), mixer.label}.isdisjoint(self.without_mlp),
            dropout=self.dropout,
            defaults=Defaults(
                self.precision, self.scan, "kernel" if self.matrix_kernel else "chunked", self.fused_attention
            ),
        )
        if name not in MIXERS:
            with blaming_code(name, f"The mixer {name} does not fit. "):
                block.plan  # noqa: B018  (tracing it finds its mistakes)
        return block

    def kernel_calls(self) -> list[Any]:
        return list(dict.fromkeys(call for name in self.block_mixers() for call in self._blocks[name].survey.calls))

    def context_limit(self) -> int | None:
        limits = [self._blocks[name].mixer.context_limit() for name in self.mixer_names()[: self.depth]]
        return min(filter(None, [*limits, self.context if self.design.learned_positions else None]), default=None)

    def is_limited_by_context(self) -> bool:
        return self.context_limit() == self.context

    def plan(self) -> Plan:
        design, width, vocabulary = self.design, self.width, self.vocabulary_size
        head = {}
        if design.head:
            head["weight"] = Parameter((width, vocabulary), design.head, token_axis=1)
        if design.head_bias:
            head["bias"] = Parameter((vocabulary,), zeros, token_axis=0)
        blocks = {f"block_{n}": self._blocks[name].plan for n, name in enumerate(self.block_mixers())}
        head = design.norm_plan("norm", width) | with_role("output", head)
        return {"embedding": self._embedding.plan(), **blocks, "head": head}

    def initial_state(self, batch_size: int) -> State:
        """Checkpoints store a carried state under these names."""
        state: State = {
            "ngrams": self._embedding.initial_state(batch_size),
            "blocks": [self._blocks[name].initial_state(batch_size) for name in self.block_mixers()],
        }
        if self.design.learned_positions or any(mixer.reads_positions for mixer in self.built_mixers()):
            state["length"] = np.zeros(batch_size, np.int32)
        return state

    def __call__(
        self, params: Params, tokens: Int[Array, "batch time"], state: State = None, **options: Array | None
    ) -> tuple[Float[Array, "batch time vocab"], State]:
        return super().__call__(params, tokens, self._with_room_for(tokens, state), **options)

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
        if not isinstance(earlier := state.get("length", 0), jax.core.Tracer) and np.asarray(earlier).any():
            state = self._with_room_for(tokens, state)  # under `jit`, the caller makes room
        return self._read(params, tokens, state, self._segments(tokens, state, lengths, resets), key)

    def forked_features(
        self, params: Params, tokens: Array, resets: Array, forks: Array, *, key: Array | None = None
    ) -> Stream:
        segments = Segments(tokens.shape, resets=resets, forks=forks)
        return self._read(params, tokens, self.initial_state(len(tokens)), segments, key)[0]

    def activations(self, params: Params, tokens: Int[Array, "batch time"], state: State = None) -> Activations:
        state = self._with_room_for(tokens, state)
        segments = self._segments(tokens, state)
        x, _ = self._embed(params, tokens, state["ngrams"], segments, None)
        outputs, states, sown = [], [], []
        for name, layer in zip(self.block_mixers(), _layers(params, state, None), strict=True):
            x, onward, values = self._block(name, segments, x, layer, watch=True)
            outputs.append(x.astype(jnp.float32))
            states.append(onward)
            sown.append(values)
        return Activations(self.logits(params, self.final_norm(params, x)), outputs, states, sown)

    def embed(self, params: Params, tokens: Int[Array, "batch time"], segments: Segments | None = None) -> Stream:
        """The first block's input, for rows that continue no earlier call."""
        ngrams = self._embedding.initial_state(len(tokens))
        segments = self._whole_rows(tokens) if segments is None else segments
        return self._embed(params, tokens, ngrams, segments, None)[0].astype(jnp.float32)

    def block(
        self,
        params: Params,
        number: int,
        x: Stream,
        state: State = None,
        segments: Segments | None = None,
        key: Array | None = None,
    ) -> tuple[Stream, State]:
        """One block by itself: its output for the stream `x`, and its next state. A `key` turns dropout on.

        Of `params`, it reads only the part `block_NUMBER`.
        """
        name, x, layer, segments = self._alone(params, number, x, state, segments, key)
        y, state, _ = self._block(name, segments, x, layer)
        return y.astype(jnp.float32), state

    def mixer_input(self, params: Params, number: int, x: Stream) -> Stream:
        """What that block's mixer reads, given the block's input."""
        block = self._blocks[self._mixer_of(number)]
        return block.mixer_input(x.astype(activation_type(self.precision)), params[f"block_{number}"]).astype(
            jnp.float32
        )

    def mix(
        self,
        params: Params,
        number: int,
        x: Stream,
        state: State = None,
        segments: Segments | None = None,
        key: Array | None = None,
    ) -> tuple[Stream, State]:
        """As `block`, for its mixer alone: from `mixer_input` to what the block adds to the stream."""
        name, x, layer, segments = self._alone(params, number, x, state, segments, key)
        y, state, _ = self._mix(name, segments, x, layer)
        return y.astype(jnp.float32), state

    @jax.named_scope("logits")
    def final_norm(self, params: Params, x: Stream) -> Stream:
        """From the last block's output to the features that `logits` reads."""
        return self.design.normalize(params["head"].get("norm"), x.astype(jnp.float32))

    @jax.named_scope("logits")
    def logits(self, params: Params, features: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        if "weight" in params["head"]:  # its own, or a tied table as it is held for decoding
            return dense(params["head"], features, self.precision, rounded=False)
        table = params["embedding"]["tokens"]
        if features.size > self.width or isinstance(table, Stored):
            return dense(params["head"] | {"weight": table.T}, features, self.precision, rounded=False)
        # For one row, XLA would keep the transposition, and read the table more slowly through it.
        logits = contract("rw,vw->rv", features.reshape(1, -1), table, self.precision)
        return logits.reshape(*features.shape[:-1], -1) + params["head"].get("bias", 0)

    def sparse_tables(self) -> tuple[str, ...]:
        # A subclass that computes its own features may read any row.
        return (_NGRAMS,) if self.design.ngrams and type(self).features is Stack.features else ()

    def rows_read(self, tokens: Array, state: State, resets: Array | None) -> dict[str, Array]:
        history = self._embedding.initial_state(len(tokens)) if state is None else state["ngrams"]
        segments = Segments(tokens.shape, resets=resets)
        return {name: self._embedding.ngram_rows(tokens, history, segments)[0] for name in self.sparse_tables()}

    def _with_room_for(self, tokens: Array, state: State) -> State:
        """Under `jit`, a given state's length is unknown, so its caches get all the room that they can use."""
        if state is None:
            return fresh_state(self, len(tokens), room_for(tokens.shape[1]))
        earlier = state.get("length") if isinstance(state, dict) else None
        if earlier is None or isinstance(earlier, jax.core.Tracer):
            return grown(self, state, None)
        return grown(self, state, room_for(int(np.asarray(earlier).max()) + tokens.shape[1]))

    def _segments(
        self, tokens: Array, state: State, lengths: Array | None = None, resets: Array | None = None
    ) -> Segments:
        if lengths is None and resets is None:
            self.check_window(tokens.shape[1])
        # An initial state is a constant while tracing, so training compiles no look at an empty cache.
        earlier = state.get("length")
        fresh = isinstance(earlier, np.ndarray) and not earlier.any()
        return Segments(tokens.shape, lengths, resets, earlier=None if fresh else earlier)

    def _whole_rows(self, rows: Array) -> Segments:
        self.check_window(rows.shape[1])
        return Segments(rows.shape[:2])

    def _mixer_of(self, number: int) -> str:
        if number not in range(self.depth):
            raise UserError(f"This model has no block {number}. Give a number from 0 to {self.depth - 1}.")
        return self.block_mixers()[number]

    def _alone(
        self, params: Params, number: int, x: Stream, state: State, segments: Segments | None, key: Array | None
    ) -> tuple[str, Stream, Layer, Segments]:
        """The arguments of a call of one block."""
        name = self._mixer_of(number)
        segments = self._whole_rows(x) if segments is None else segments
        if state is None:
            state = self._blocks[name].initial_state(len(x))
        elif self._blocks[name].mixer.reads_positions and segments.earlier is None:
            raise UserError(
                f"To go on from a state, block {number} must know how many tokens each row has read. "
                "Give segments=ssmjax.Segments(x.shape[:2], earlier=counts)."
            )
        noise = None if key is None else jax.random.key_data(key)
        layer = Layer(params[f"block_{number}"], jax.tree.map(_unstored, state), noise)
        return name, x.astype(activation_type(self.precision)), layer, segments

    def _read(
        self, params: Params, tokens: Array, state: State, segments: Segments, key: Array | None
    ) -> tuple[Stream, State]:
        noise = None if key is None else jax.random.key_data(key)
        x, ngrams = self._embed(params, tokens, state["ngrams"], segments, noise)
        layers = _layers(params, state, noise)
        runs = [functools.partial(self._block, name, segments) for name in self.block_mixers()]
        if self.rematerialize and tokens.shape[1] > 1:  # decoding should not copy the weights for every token
            x, blocks = recomputing(runs[: len(self.mixer_names())], x, layers)
        else:
            blocks = []
            for n, (run, layer) in enumerate(zip(runs, layers, strict=True)):
                with jax.named_scope(f"block_{n}"):
                    x, block_state, _ = run(x, layer)
                blocks.append(block_state)
        onward = {"ngrams": ngrams, "blocks": blocks} | ({"length": segments.total} if "length" in state else {})
        return self.final_norm(params, x), onward

    def _embed(
        self, params: Params, tokens: Array, state: State, segments: Segments, noise: Noise
    ) -> tuple[Stream, State]:
        places = params[NGRAM_PLACES]["ngrams"] if NGRAM_PLACES in params else None
        x, state = self._embedding(params["embedding"], tokens, state, segments, noise, places)
        return x.astype(activation_type(self.precision)), state

    # Jitted so that each kind of block is traced and differentiated once, however deep the stack.
    @functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="watch")
    def _block(
        self, name: str, segments: Segments, x: Stream, layer: Layer, *, watch: bool = False
    ) -> tuple[Stream, State, Sown]:
        return self._blocks[name](x, layer, segments, watch)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _mix(self, name: str, segments: Segments, x: Stream, layer: Layer) -> tuple[Stream, State, Sown]:
        return self._blocks[name].mix(x, layer, segments)


def _layers(params: Params, state: State, noise: Noise) -> list[Layer]:
    layers = []
    for n, block_state in enumerate(state["blocks"]):
        noise = None if noise is None else scramble(noise + 1)
        layers.append(Layer(params[f"block_{n}"], jax.tree.map(_unstored, block_state), noise))
    return layers


def _unstored(x: Any) -> Any:
    """A fresh state is one number, broadcast. As a NumPy constant, the program would hold and read all of it."""
    is_uniform = isinstance(x, np.ndarray) and x.size > 0 and not any(x.strides)
    return jnp.full(x.shape, x.flat[0]) if is_uniform else x
