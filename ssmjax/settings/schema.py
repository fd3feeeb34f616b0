"""Every setting of a run, as frozen dataclasses. `docs/settings.md` describes each one.

Runs store these resolved, so a new field whose default changes behaviour needs a row in `runs/upgrading.py`.
"""

import dataclasses
import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ssmjax.errors import UserError
from ssmjax.settings.durations import parse_duration
from ssmjax.settings.validation import BelowOne, Count, Fraction, Natural, NonNegative, Pace, Positive, Seed, Share

Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True)
class DataSettings:
    paths: tuple[str, ...] = ()  # none: the text that ships with Python
    validation_paths: tuple[str, ...] = ()  # none: hold out some of the data, as `split` says
    tokenizer: str = "byte"
    validation_fraction: BelowOne = 0.1
    validation_limit: Count = 1_000_000  # the most tokens that the fraction may take
    split: Literal["spread", "end"] = "spread"  # hold out a share of every file, or the end of the joined text
    weights: tuple[Positive, ...] = ()  # one for each path, which makes them a mixture
    keep_splits: bool | None = None  # go by the names of a folder's files; none: only where they leave no doubt
    format: Literal["auto", "text", "json", "csv"] = "auto"
    field: str = "text"  # or several, with commas between them, or a template such as "{question} {answer}"
    # A conversation's own word for a role, and the role that it means.
    roles: dict[str, str] = dataclasses.field(default_factory=dict, hash=False)
    # How running text has a conversation; auto: by the chat template if the tokenizer has one, else as a transcript.
    conversations: Literal["auto", "template", "transcript"] = "auto"
    join_rows: bool = False  # a file's records are the lines of one document
    separator: str = "<|endoftext|>"  # a line that holds only this ends a document; empty: none does
    special_tokens: Literal["text", "tokens"] = "text"  # what the spelling of one in the data becomes
    add_tokens: tuple[str, ...] = ()
    encoding: str = "auto"
    token_bits: Count | None = None  # the width of ids in a headerless token file
    strict: bool = True  # refuse data that is very likely a mistake, such as validation text that is trained on

    def __post_init__(self) -> None:
        if not all(it.strip() for it in self.add_tokens):
            raise UserError("data.add_tokens has an empty token. Remove it.")


@dataclass(frozen=True)
class OptimizerSettings:
    name: str = "adamw"  # or adam, muon, or a plug-in
    learning_rate: NonNegative = 1e-3
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.999
    epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    momentum: BelowOne = 0.9  # Muon's
    adam_learning_rate: NonNegative | None = None  # for all but the hidden matrices; none: the same rate
    adam_weight_decay: NonNegative | None = None  # for those too; none: see `written_out`
    decay_steps: Count | None = None  # the length that the decays suit; a longer stage gets less in proportion
    sparse_tables: bool = False  # update only the n-gram rows that a batch uses
    clip: Positive | None = None
    skip_above: Positive | None = None
    skip_limit: Count = 25  # withheld updates in a row that stop the run
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # more arguments for a plug-in

    @property
    def is_split(self) -> bool:
        """Whether all but the hidden matrices have an AdamW of their own."""
        return self.name == "muon" or self.adam_learning_rate is not None

    def written_out(self) -> "OptimizerSettings":
        """With the default of `adam_weight_decay`, which depends on the other settings."""
        if self.adam_weight_decay is not None:
            return self
        return replace(self, adam_weight_decay=0.0 if self.is_split else self.weight_decay)


@dataclass(frozen=True)
class ScheduleSettings:
    name: Literal["constant", "cosine", "wsd"] = "constant"
    warmup_steps: Natural = 0
    decay_fraction: Fraction = 0.2  # the share of the steps over which "wsd" decays
    final_factor: Fraction = 0.0
    earlier_plans: tuple[tuple[Count, ...], ...] = ()  # (a, b): up to step a, the stage was to have b steps

    def __post_init__(self) -> None:
        plans = self.earlier_plans
        if any(len(it) != 2 or it[0] > it[1] for it in plans) or list(plans) != sorted(plans):
            raise UserError("schedule.earlier_plans must be pairs of a step and a length, in order. Leave it out.")


@dataclass(frozen=True)
class StageSettings:
    name: str
    objective: dict[str, Any] = field(default_factory=lambda: {"name": "next_token"})
    train: tuple[str, ...] = ()  # none: every part that the objective uses
    freeze: tuple[str, ...] = ()  # parts to leave out of those
    adapter_rank: Natural = 0  # above 0, those parts stay frozen, and low-rank adapters on them are trained
    adapt: tuple[str, ...] = ()  # if given, the adapters go on these instead, and `train` is trained in full
    steps: Count = 1000
    epochs: Positive | None = None  # passes over the data, which set the steps in place of `steps`
    most_epochs: Positive | None = None  # that a budget may give it
    batch_size: Count = 16
    accumulation: Count = 1
    seq_len: Count = 64
    order: Literal["shuffled", "random", "stream", "blocks", "lines"] = "shuffled"
    batch_starts: str | None = None  # a file of where each row starts, which takes the place of the order
    carry_state: bool = False
    reset_at_documents: bool = False
    paths: tuple[str, ...] = ()  # this stage's own data; none: the run's
    evaluated_batches: Natural | None = None  # at most, spread over the held-out data; none: all of it
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()

    def __post_init__(self) -> None:
        if not self.name.isidentifier():
            raise UserError(f"The stage name {self.name!r} must be a word of letters, digits and _.")
        if self.carry_state and self.order != "stream":
            raise UserError("carry_state needs each row to continue in the next batch. Add --set order=stream.")


@dataclass(frozen=True)
class SaveSettings:
    every_steps: Count | None = None
    every_minutes: Positive | None = 10.0
    keep: Count = 2
    keep_best: bool = True


@dataclass(frozen=True)
class EvaluationSettings:
    every_steps: Count | None = None  # a stage's last step is always evaluated


@dataclass(frozen=True)
class SampleSettings:
    every_steps: Count | None = None  # the run's last step is always sampled
    prompts: tuple[str, ...] = ("",)
    tokens: Natural = 200
    temperature: NonNegative = 0.8


@dataclass(frozen=True)
class ProfileSettings:
    at_step: Count | None = None  # of each stage
    steps: Count = 5


@dataclass(frozen=True)
class ServeSettings:
    host: str = "127.0.0.1"
    port: Natural = 8080
    share: Share = 0.15  # the most of the device's time that decoding takes from training
    tokens_per_second: Pace | None = None  # of each stream


@dataclass(frozen=True)
class Settings:
    model: dict[str, Any]
    stages: tuple[StageSettings, ...] = ()
    data: DataSettings = DataSettings()
    seed: Seed = 0
    budget: str | None = None  # a time, such as "10m", that sets the steps
    swap: str | None = None  # MIXER:COUNT. The model is the teacher, with that mixer in place of so much attention
    swap_choice: Literal["recall", "even"] = "recall"  # which blocks keep their attention
    swap_start: Literal["teacher", "random"] = "teacher"  # where the new mixers' weights come from
    precision: Precision = "auto"
    frozen_precision: Precision = "auto"  # auto: the run's own, under adapters or a teacher; otherwise fp32
    rematerialize: bool = False  # false: only if one row would not fit otherwise
    steps_per_call: Count = 1  # of one compiled program, with no return to the host between them
    allow_untrained: bool = False  # let a stage build on frozen parts that nothing has trained
    scan: Literal["auto", "lax", "kernel"] = "auto"
    attention: Literal["auto", "plain", "kernel", "cudnn"] = "auto"
    sharding: Literal["data", "full"] = "data"
    memory: str | None = None  # of each device, such as "8GB"; none: what the device reports
    peak_tflops: Positive | None = None  # of each device, for MFU; none: from the table, or as measured
    stall_minutes: Positive = 10.0  # without progress, after which a run counts as hung
    save: SaveSettings = SaveSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    samples: SampleSettings = SampleSettings()
    profile: ProfileSettings = ProfileSettings()
    serve: ServeSettings = ServeSettings()

    def __post_init__(self) -> None:
        names = [stage.name for stage in self.stages]
        if len(set(names)) < len(names):
            raise UserError(f"Two stages share a name ({', '.join(names)}). Give each its own.")
        if self.budget is not None and not 0 < parse_duration(self.budget, "--budget") < math.inf:
            raise UserError(f"--budget {self.budget} leaves no time to train. Write it like 90s, 35m or 1h30m.")
        if self.budget and any(stage.batch_starts for stage in self.stages):
            raise UserError("batch_starts fixes the steps, so a --budget cannot set them. Leave one of them out.")
