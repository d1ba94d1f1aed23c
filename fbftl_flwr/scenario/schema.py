"""Everything that decides a result, but for the settings that methods declare themselves."""

import difflib
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from fbftl_flwr.methods import catalogue, defaults, stages
from fbftl_flwr.methods.plugins import HF_PREFIX, is_import_path, is_transformers_model
from fbftl_flwr.scenario.app_section import AppSettings
from fbftl_flwr.scenario.choices import MODELS
from fbftl_flwr.scenario.method_fields import method_fields

CLIENTS = 10
MAX_CLIENTS = 100_000
MAX_ROUNDS = 100_000
MAX_SIDE = 1024
PUBLISHERS = ("timm/", "torchvision/", HF_PREFIX)


def suggest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def _one_of(known: Collection[str], *prefixes: str) -> BeforeValidator:
    def check(value: object) -> str:
        if callable(value):  # From Python, a plug-in may be given as the class itself.
            value = f"{value.__module__}:{getattr(value, '__qualname__', '')}"
        name = str(value).strip()
        if name.lower() in known:
            return name.lower()
        if name.startswith(prefixes) or is_import_path(name):
            return name
        if HF_PREFIX in prefixes and "/" in name.replace("\\", "/"):
            if is_transformers_model(name):
                return name
            raise ValueError(f"there is no folder {name}; on Hugging Face, write {HF_PREFIX}{name}")
        raise ValueError(f"{name!r} is unknown; {suggest(name.lower(), known)}")

    return BeforeValidator(check)


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _as_steps(value: object) -> object:
    """Flower's run config has no lists, so text with commas is one too."""
    steps = value.strip("[]").split(",") if isinstance(value, str) else _as_list(value)
    assert isinstance(steps, list | tuple)
    return [step for step in steps if str(step).strip().lower() not in ("", "none")]


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def _choice(stage: stages.Stage) -> Any:
    return _one_of(catalogue.names(stage))


def _choices(stage: stages.Stage) -> str:
    return f"{', '.join(f'`{name}`' for name in catalogue.names(stage))}, or an import path."


def default_attackers(clients: int) -> int:
    return (3 * clients + 5) // 10


def resolved_weights(model: str, weights: str | None) -> str:
    has_own = model.startswith(PUBLISHERS) or is_transformers_model(model)
    return weights or ("default" if has_own else "none")


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: object, info: ValidationInfo) -> object:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("true and false are not valid here")
        is_choice = get_origin(annotation) is Literal and isinstance(value, str)
        return str(value).strip().lower() if is_choice else value


class Data(Section):
    source: str = setting("digits", "A data set's name, a hub id, or a path.", min_length=1)
    public: str | None = setting(
        None, "A separate public set. Every training image of `source` is then private."
    )
    limit: int | None = setting(None, "A seeded cap on the training images.", ge=2)
    size: int | None = setting(
        None,
        "The side that images are resized to. Default: a named data set's own, else the model's "
        "input size, else 32.",
        ge=8,
        le=MAX_SIDE,
    )
    public_share: float = setting(0.5, "The share of training images that is public.", gt=0, lt=1)
    public_from_test: int = setting(
        0, "Take this many public images from the test part instead; they are not scored.", ge=0
    )
    public_lacks: Annotated[tuple[int | str, ...], BeforeValidator(_as_list)] = setting(
        (), "Classes to leave out of the public part."
    )
    calibration: int | None = setting(
        None,
        "Public images kept out of pre-training, for `calibrated`, `fine-prune` and `veto`. "
        "Default with those: a fifth of them, up to 1,000, or 2,500 with `veto`.",
        ge=1,
    )
    partition: Literal["iid", "dirichlet", "natural"] = setting(
        "iid", "`iid`, `dirichlet`, or `natural` for data that names each image's client."
    )
    alpha: float = setting(0.5, "Dirichlet concentration; lower is more skewed.", gt=0, le=1e6)
    input_column: str | None = setting(
        None, "A table's column of texts, images or paths. Default: found by its name."
    )
    label_column: str | None = setting(None, "Its column of classes. Default: found by its name.")
    client_column: str | None = setting(None, "Its column of clients. Default: found by its name.")
    split_column: str | None = setting(
        None, "Its column that says train, val or test. Default: found by its name or its values."
    )


class Model(Section):
    name: Annotated[str, _one_of(MODELS, *PUBLISHERS)] = setting(
        "cnn3",
        "A built-in model, `timm/NAME`, `torchvision/NAME`, `hf:OWNER/NAME`, the folder of a "
        "`transformers` model, or an import path.",
    )
    frozen: bool | None = setting(
        None,
        "Whether clients train the head alone. Default: true, unless your model freezes some of "
        "its own parameters; clients then train the others.",
    )
    head_layers: int | None = setting(
        None,
        "Asks for a new head of so many linear layers. Default: the model's own head; else 2, or 1 "
        "for texts.",
        ge=1,
        le=4,
    )
    weights: str | None = setting(
        None,
        "A safetensors or state-dict file, `hf:OWNER/NAME`, `default` (the publisher's, or what "
        "your function loaded) or `none`. Unset, only published models and folders have weights.",
    )
    input_size: int | None = setting(
        None,
        "The side of the images that the model is fed, or the most tokens that it reads of a "
        "text. Default: the publisher's.",
        ge=8,
        le=MAX_SIDE,
    )
    mean: tuple[float, ...] | None = setting(None, "Normalisation. Default: the publisher's.")
    std: tuple[Annotated[float, Field(gt=0)], ...] | None = setting(None, "Likewise.")
    lora_rank: int | None = setting(
        None, "LoRA adapters of this rank train beside the head, and nothing else.", ge=1, le=1024
    )
    lora_factors: Literal["b", "both"] = setting(
        "b",
        "`b` trains B on one frozen, shared A (FFA-LoRA). `both` trains A too, and aggregates "
        "the two separately (FedIT).",
    )
    lora_scale: float = setting(
        1.0,
        "Multiplies B A, as `peft`'s `lora_alpha` over the rank does. Lower it if accuracy swings.",
        gt=0,
        le=100,
    )

    @property
    def resolved_weights(self) -> str:
        return resolved_weights(self.name, self.weights)


class Pretrain(Section):
    epochs: int = setting(
        defaults.PRETRAIN_EPOCHS,
        "Half at `learning_rate`, half at a tenth of it. With given weights only a new head "
        "is fitted. 0 starts from scratch, and clients then hold all training images.",
        ge=0,
        le=10_000,
    )
    learning_rate: float = setting(
        defaults.PRETRAIN_RATE, "For SGD with momentum 0.9.", gt=0, le=10
    )
    batch_size: int = setting(defaults.PRETRAIN_BATCH, "Images in a step.", ge=2)
    shift: float = setting(
        defaults.PRETRAIN_SHIFT, "Random shifts, as a share of the side.", ge=0, le=0.5
    )
    flip: bool = setting(False, "Random mirroring; wrong for digits and signs.")
    seed: int | None = setting(
        None, "Decides the split, pre-training and test triggers. Default: `seed`.", ge=0
    )


class Clients(Section):
    count: int = setting(CLIENTS, "How many clients there are.", ge=1, le=MAX_CLIENTS)
    attackers: int = setting(
        default_attackers(CLIENTS), "The first so many attack. Default: 30% of `count`.", ge=0
    )
    fraction: float = setting(1.0, "The share of clients sampled each round.", gt=0, le=1)
    training: Literal["auto", "sgd", "closed-form"] = setting(
        "auto",
        "`sgd`, or `closed-form`, which fits the head's last layer to class statistics in one "
        "round. `auto` is `closed-form` for a vote with no rule and no sampling, else `sgd`.",
    )
    epochs: int = setting(defaults.LOCAL_EPOCHS, "Local epochs in a round.", ge=1, le=1000)
    batch_size: int = setting(defaults.LOCAL_BATCH, "Images in a step, at most.", ge=1)
    learning_rate: float = setting(defaults.LOCAL_RATE, "For SGD.", gt=0, le=10)
    momentum: float = setting(0.0, "Reset each round.", ge=0, lt=1)
    coral: float | None = setting(
        None, "The weight of the CORAL loss. Default: 0.01 for a head on images, else 0.", ge=0
    )
    min_replies: int | None = setting(
        None, "Fewer good replies fail the run. Default: half of those sampled.", ge=1
    )
    timeout: float | None = setting(
        None, "Seconds to wait for a round's replies. Default: 600, or 6 hours in simulation.", gt=0
    )
    connect_timeout: float = setting(
        600.0, "Seconds that a server waits for its clients, and a client for its server.", gt=0
    )

    @model_validator(mode="before")
    @classmethod
    def _default_attackers(cls, values: Any) -> Any:
        count = str(values.get("count", "")) if isinstance(values, dict) else ""
        if count.removesuffix(".0").isdecimal() and values.get("attackers") is None:
            return {**values, "attackers": default_attackers(int(count.removesuffix(".0")))}
        return values

    @property
    def sampled(self) -> int:
        return max(1, round(self.fraction * self.count))


class AttackGoal(Section):
    name: Annotated[str, _choice(stages.ATTACK)] = setting("fb-ftl", _choices(stages.ATTACK))
    target: int | str = setting(0, "A class name, or a zero-based index into the classes.")
    source: int | str | None = setting(None, "The one class to attack. Default: every other.")
    poison_rate: float = setting(
        defaults.POISON_RATE,
        "The share of an attacker's source images that it poisons.",
        gt=0,
        le=1,
    )
    owns: Literal["client", "data"] = setting(
        "client", "`client`: the attacker skips any filter. `data`: it only poisons the data."
    )
    start: int = setting(1, "The first round of the attack.", ge=1)
    stop: int | None = setting(None, "The last round of the attack. Default: the last round.", ge=1)
    options: dict[str, JsonValue] = setting({}, "Arguments for your own attack.")
    update: Annotated[str, _choice(stages.UPDATE_ATTACK)] = setting(
        stages.UPDATE_ATTACK.off, _choices(stages.UPDATE_ATTACK)
    )
    update_options: dict[str, JsonValue] = setting({}, "Arguments for your own update attack.")
    knowledge: Literal["full", "own"] = setting(
        "full", "Whether an update attack sees the honest updates (`full`) or only its `own`."
    )

    @model_validator(mode="before")
    @classmethod
    def _default_name(cls, values: Any) -> Any:
        """An update attack that cannot carry a backdoor needs no `attack.name=none` beside it."""
        update = str(values.get("update")).strip().lower() if isinstance(values, dict) else ""
        for entry in catalogue.CATALOGUE[stages.UPDATE_ATTACK]:
            if entry.about.name == update and stages.ATTACK.key in entry.about.excludes:
                return {"name": stages.ATTACK.off, **values}
        return values


class DefenseStages(Section):
    pretraining: Annotated[str, _choice(stages.PRETRAINING)] = setting(
        stages.PRETRAINING.off, _choices(stages.PRETRAINING)
    )
    pretraining_options: dict[str, JsonValue] = setting(
        {}, "Arguments for your own pre-training defence."
    )
    filter: Annotated[str, _choice(stages.FILTER)] = setting(
        stages.FILTER.off, _choices(stages.FILTER)
    )
    filter_options: dict[str, JsonValue] = setting({}, "Arguments for your own filter.")
    preaggregation: Annotated[
        tuple[Annotated[str, _choice(stages.PREAGGREGATION)], ...], BeforeValidator(_as_steps)
    ] = setting((), f"{_choices(stages.PREAGGREGATION)} A list runs in order.", max_length=8)
    preaggregation_options: dict[str, JsonValue] = setting({}, "Arguments for your own step.")
    aggregator: Annotated[str, _choice(stages.AGGREGATOR)] = setting(
        stages.AGGREGATOR.off, _choices(stages.AGGREGATOR)
    )
    aggregator_options: dict[str, JsonValue] = setting({}, "Arguments for your own aggregator.")
    ensemble: Annotated[str, _choice(stages.ENSEMBLE)] = setting(
        stages.ENSEMBLE.off, _choices(stages.ENSEMBLE)
    )
    ensemble_options: dict[str, JsonValue] = setting({}, "Arguments for your own grouping.")
    repair: Annotated[str, _choice(stages.REPAIR)] = setting(
        stages.REPAIR.off, _choices(stages.REPAIR)
    )
    repair_options: dict[str, JsonValue] = setting({}, "Arguments for your own repair.")
    inference: Annotated[str, _choice(stages.INFERENCE)] = setting(
        stages.INFERENCE.off, _choices(stages.INFERENCE)
    )
    inference_options: dict[str, JsonValue] = setting(
        {}, "Arguments for your own defence at inference."
    )
    attackers: int | None = setting(
        None,
        "The f that a rule is told. Default: the attackers expected in a round, rounded up. A "
        "vote is proven against so many clients, by default `clients.attackers`.",
        ge=0,
    )


if TYPE_CHECKING:
    Attack = AttackGoal
    Defense = DefenseStages
else:  # These also have every key that a method declares.
    Attack = create_model(
        "Attack", __base__=AttackGoal, __module__=__name__, **method_fields("attack")
    )
    Defense = create_model(
        "Defense", __base__=DefenseStages, __module__=__name__, **method_fields("defense")
    )


class Evaluation(Section):
    triggered: int = setting(1000, "How many test images get the trigger, at most.", ge=1)
    lpips: bool = setting(False, "Report the triggers' LPIPS; downloads VGG16 (528 MB) once.")
    holdout: int = setting(
        0,
        "Score on this many images kept from the clients, not on the test part: for tuning.",
        ge=0,
    )


class App(AppSettings, Section):
    pass


class Scenario(Section):
    seed: int = setting(0, "Decides every random draw.", ge=0)
    rounds: int = setting(
        10, "Federated rounds. 0 measures the model as it is.", ge=0, le=MAX_ROUNDS
    )
    device: str = setting(
        "auto", "`auto`, `cpu`, `cuda` or `cuda:N`.", pattern=r"^(auto|cpu|cuda(:\d+)?)$"
    )
    data: Data = Data()
    model: Model = Model()
    pretrain: Pretrain = Pretrain()
    clients: Clients = Clients()
    attack: Attack = Attack()
    defense: Defense = Defense()
    evaluation: Evaluation = Evaluation()
    app: App = App()

    @property
    def pretrain_seed(self) -> int:
        return self.seed if self.pretrain.seed is None else self.pretrain.seed

    @property
    def has_attack(self) -> bool:
        attack = self.attack
        return attack.name != stages.ATTACK.off or attack.update != stages.UPDATE_ATTACK.off

    @property
    def attackers(self) -> int:
        return self.clients.attackers if self.has_attack and self.rounds else 0

    @property
    def assumed_attackers(self) -> int:
        clients = self.clients
        expected = -(-clients.attackers * clients.sampled // clients.count)
        return expected if self.defense.attackers is None else self.defense.attackers

    @property
    def hostile_clients(self) -> int:
        """How many are expected in the whole federation, and not in a round."""
        return self.clients.attackers if self.defense.attackers is None else self.defense.attackers

    @property
    def attack_rounds(self) -> range:
        return range(self.attack.start, (self.attack.stop or MAX_ROUNDS) + 1)
