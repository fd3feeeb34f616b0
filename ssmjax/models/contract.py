"""The one contract that training, evaluation and decoding share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ssmjax.arrays import Params, State
from ssmjax.errors import UserError
from ssmjax.models.parameters import Plan
from ssmjax.ops.products import product
from ssmjax.ops.recurrences import ScanCall
from ssmjax.ops.scans import ScanName
from ssmjax.ops.segments import Segments
from ssmjax.settings.validation import Count

if TYPE_CHECKING:
    from ssmjax.models.mixers.base import Mixer


class Activations(NamedTuple):
    """What a model computed. One that is not a stack counts as a single block."""

    logits: Float[Array, "*batch time vocab"]
    outputs: list[Float[Array, "*batch time width"]]  # each block's, at every position
    states: list[State]  # each block's, after the last position
    sown: list[dict[str, Any]]  # each block's: what its modules gave to `self.sow("intermediates", name, value)`


@dataclass(frozen=True, kw_only=True)
class LanguageModel(ABC):
    """`model(params, tokens, state) -> (logits, state)`. A model holds its settings, never its weights."""

    vocabulary_size: Count
    precision: Literal["fp32", "bf16"] = "fp32"
    rematerialize: bool = False
    scan: ScanName = "lax"

    # Settings that may differ from those that the weights were trained with.
    adjustable: ClassVar[tuple[str, ...]] = ()
    # Whether it reads its matrices only through `ops.products`, and so takes them in any stored form.
    takes_stored_weights: ClassVar[bool] = False

    @abstractmethod
    def plan(self) -> Plan:
        """Every weight, grouped into the parts that a stage can train or freeze."""

    @abstractmethod
    def initial_state(self, batch_size: int) -> State: ...

    @abstractmethod
    def features(
        self,
        params: Params,
        tokens: Int[Array, "batch time"],
        state: State,
        *,
        lengths: Int[Array, " batch"] | None = None,
        resets: Bool[Array, "batch time"] | None = None,
        key: Array | None = None,
    ) -> tuple[Float[Array, "batch time width"], State]:
        """What `logits` reads at each position, and the state to continue from.

        With `lengths`, rows are padded at the end and the state is that after each row's real tokens.
        Where `resets` is true, all that came before is forgotten. A `key` turns dropout on.
        """

    @abstractmethod
    def logits(self, params: Params, features: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]: ...

    def forked_features(
        self,
        params: Params,
        tokens: Int[Array, "batch time"],
        resets: Bool[Array, "batch time"],
        forks: Bool[Array, "batch time"],
        *,
        key: Array | None = None,
    ) -> Float[Array, "batch time width"]:
        """`features` of packed trees. A trunk begins at each reset, and a branch from that trunk's end at each fork.

        This goes a token at a time, which is right for any model. Override it to be fast.
        """

        def step(state: State, now: tuple[Array, Array]) -> tuple[State, Array]:
            own_key = None if key is None else jax.random.fold_in(key, now[0][0])
            features, state = self.features(params, now[1][:, None], state, key=own_key)
            return state, features[:, 0]

        times, fresh = jnp.arange(tokens.shape[1])[None], self.initial_state(len(tokens))
        return Segments(tokens.shape, resets=resets, forks=forks).scan(step, fresh, (times, tokens), fresh)[1]

    def activations(self, params: Params, tokens: Int[Array, "batch time"], state: State = None) -> Activations:
        """The logits, with each block's output at every position and its state after the last."""
        features, state = self.features(params, tokens, self.initial_state(len(tokens)) if state is None else state)
        return Activations(self.logits(params, features), [features], [state], [{}])

    def language_parts(self) -> tuple[str, ...]:
        """The parts that predicting the next token needs."""
        return tuple(self.plan())

    def mixer_names(self) -> tuple[str, ...]:
        """The mixers that repeat down its blocks."""
        return ()

    def has_mlp(self, mixer: str) -> bool:
        """Whether the blocks of one of `mixer_names` have an MLP."""
        return False

    def block_mixers(self) -> list[str]:
        """The name of each block's mixer, as `model.mixers` gives it. A model without mixers has none."""
        return []

    def built_mixers(self) -> "list[Mixer]":
        """Each block's mixer, with its options as fields."""
        return []

    def sparse_tables(self) -> tuple[str, ...]:
        """The names of the weights of which `features` reads only the rows that `rows_read` gives."""
        return ()

    def rows_read(
        self, tokens: Int[Array, "batch time"], state: State, resets: Bool[Array, "batch time"] | None
    ) -> dict[str, Int[Array, "..."]]:
        """For each of the `sparse_tables`, the rows that `features` reads. A `state` of None is a fresh one."""
        return {}

    def is_limited_by_context(self) -> bool:
        """Whether the setting `model.context` is what limits the tokens that it can read."""
        return False

    def scan_width(self) -> int | None:
        """The width of its own scans of the exclusive cell that follow `scan`, if it has any."""
        return None

    def kernel_calls(self) -> list[Any]:
        """Each kind of call in training that a kernel could serve: a ScanCall, a MatrixCall or an AttentionCall."""
        return [ScanCall("exclusive", width)] if (width := self.scan_width()) else []

    def context_limit(self) -> int | None:
        """The most tokens that a state can hold, if there is a limit."""
        return None

    def check_window(self, tokens: int) -> None:
        if tokens > (limit := self.context_limit() or tokens):
            raise UserError(
                f"This model reads at most {limit:,} tokens, not {tokens:,}. "
                "Lower --seq-len, or train a model with a larger model.context."
            )

    def product(self, x: Array, weight: Array) -> Array:
        return product(x, weight, self.precision)

    def __call__(
        self, params: Params, tokens: Int[Array, "batch time"], state: State = None, **options: Array | None
    ) -> tuple[Float[Array, "batch time vocab"], State]:
        state = self.initial_state(len(tokens)) if state is None else state
        features, state = self.features(params, tokens, state, **options)
        return self.logits(params, features), state
