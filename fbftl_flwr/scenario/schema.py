"""Everything that decides a result. The descriptions are also the manual's reference page."""

import difflib
from collections.abc import Collection
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fbftl_flwr.methods.plugins import is_import_path
from fbftl_flwr.scenario import methods

MAX_CLIENTS = 100_000
MAX_ROUNDS = 100_000
MAX_SIDE = 1024


def suggest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def _one_of(known: Collection[str], *prefixes: str, plug_in: bool = True) -> BeforeValidator:
    def check(value: object) -> str:
        if callable(value):  # From Python, a plug-in may be given as the class itself.
            value = f"{value.__module__}:{getattr(value, '__qualname__', '')}"
        name = str(value).strip()
        if name.lower() in known:
            return name.lower()
        if name.startswith(prefixes) or (plug_in and is_import_path(name)):
            return name
        raise ValueError(f"{name!r} is unknown; {suggest(name.lower(), known)}")

    return BeforeValidator(check)


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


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
        "Public images kept out of pre-training, for the calibrated filter. Default with that "
        "filter: a fifth of them, up to 1,000.",
        ge=1,
    )
    partition: Literal["iid", "dirichlet", "natural"] = setting(
        "iid", "`iid`, `dirichlet`, or `natural` for data that names each image's client."
    )
    alpha: float = setting(0.5, "Dirichlet concentration; lower is more skewed.", gt=0, le=1e6)
    input_column: str | None = setting(
        None, "A table's column of images or their paths. Default: found by its name."
    )
    label_column: str | None = setting(None, "Its column of classes. Default: found by its name.")
    client_column: str | None = setting(None, "Its column of clients. Default: found by its name.")
    split_column: str | None = setting(
        None, "Its column that says train, val or test. Default: found by its name or its values."
    )


class Model(Section):
    name: Annotated[str, _one_of(methods.MODELS, "timm/", "torchvision/")] = setting(
        "cnn3", "A built-in model, `timm/NAME`, `torchvision/NAME`, or an import path."
    )
    frozen: bool = setting(True, "Whether clients train the head alone.")
    head_layers: int | None = setting(
        None, "Linear layers in the head. Default: the model's own, or 2.", ge=1, le=4
    )
    weights: str | None = setting(
        None,
        "A safetensors or state-dict file, `hf:OWNER/NAME`, `default` (the publisher's, or what "
        "your function loaded) or `none`. Unset, only timm and torchvision models have weights.",
    )
    input_size: int | None = setting(
        None, "The side that the model is fed. Default: the publisher's.", ge=8, le=MAX_SIDE
    )
    mean: tuple[float, ...] | None = setting(None, "Normalisation. Default: the publisher's.")
    std: tuple[Annotated[float, Field(gt=0)], ...] | None = setting(None, "Likewise.")

    @property
    def resolved_weights(self) -> str:
        published = self.name.startswith(("timm/", "torchvision/"))
        return self.weights or ("default" if published else "none")


class Pretrain(Section):
    epochs: int = setting(
        10,
        "Half at `learning_rate`, half at a tenth of it. With given weights only the head is "
        "fitted. 0 starts from scratch, and clients then hold all training images.",
        ge=0,
        le=10_000,
    )
    learning_rate: float = setting(0.1, "For SGD with momentum 0.9.", gt=0, le=10)
    batch_size: int = setting(64, "Images in a step.", ge=2)
    shift: float = setting(0.1, "Random shifts, as a share of the side.", ge=0, le=0.5)
    flip: bool = setting(False, "Random mirroring; wrong for digits and signs.")
    seed: int | None = setting(
        None, "Decides the split, pre-training and test triggers. Default: `seed`.", ge=0
    )


class Clients(Section):
    count: int = setting(10, "How many clients there are.", ge=1, le=MAX_CLIENTS)
    attackers: int = setting(3, "The first so many attack. Default: 30% of `count`.", ge=0)
    fraction: float = setting(1.0, "The share of clients sampled each round.", gt=0, le=1)
    epochs: int = setting(1, "Local epochs in a round.", ge=1, le=1000)
    batch_size: int = setting(64, "Images in a step, at most.", ge=1)
    learning_rate: float = setting(0.1, "For SGD.", gt=0, le=10)
    momentum: float = setting(0.0, "Reset each round.", ge=0, lt=1)
    coral: float | None = setting(
        None, "The weight of the CORAL loss. Default: 0.01 if frozen, else 0.", ge=0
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
            return {**values, "attackers": (3 * int(count.removesuffix(".0")) + 5) // 10}
        return values

    @property
    def sampled(self) -> int:
        return max(1, round(self.fraction * self.count))


class Attack(Section):
    name: Annotated[str, _one_of(methods.ATTACKS)] = setting(
        "fb-ftl", "A built-in attack or an import path."
    )
    target: int | str = setting(0, "A class name, or a zero-based index into the classes.")
    source: int | str | None = setting(None, "The one class to attack. Default: every other.")
    poison_rate: float = setting(
        0.5, "The share of an attacker's source images that it poisons.", gt=0, le=1
    )
    owns: Literal["client", "data"] = setting(
        "client", "`client`: the attacker skips any filter. `data`: it only poisons the data."
    )
    start: int = setting(1, "The first round of the attack.", ge=1)
    stop: int | None = setting(None, "The last round of the attack. Default: the last round.", ge=1)
    scale: Annotated[float, Field(gt=0, le=1e6)] | Literal["auto"] = setting(
        1.0,
        "Multiplies attackers' updates. `auto` is each round's clients / attackers.",
    )
    neurotoxin: float | None = setting(
        None, "Neurotoxin: the share of coordinates that may move, such as 0.95.", gt=0, le=1
    )
    tau: float = setting(0.7, "The Grad-CAM threshold; lower gives larger masks.", ge=0, lt=1)
    steps: int = setting(40, "Distillation steps.", ge=1, le=100_000)
    step_size: float = setting(0.2, "Adam's first step, in pixels of range 1.", gt=0, le=1)
    matching: Literal["head", "all-image", "all-batch", "cross-entropy"] = setting(
        "head",
        "`head` by image (ours); all parameters: `all-image`, `all-batch` (the paper's); or "
        "`cross-entropy`, a plain adversarial patch.",
    )
    variant: Literal["plain-noise", "lpips-noise", "lpips-original"] = setting(
        "plain-noise", "Loss and start: `plain-noise`, `lpips-noise` or `lpips-original`."
    )
    lpips_weight: float = setting(5.0, "The weight of LPIPS in the loss.", ge=0)
    placement: Literal["gradcam", "corner", "corner-obfuscated"] = setting(
        "gradcam",
        "`gradcam`, `corner`, or `corner-obfuscated`, with noise over the Grad-CAM region.",
    )
    size: int | None = setting(
        None,
        "Side at 32 pixels of the square (default 4) or corner patch (default 8).",
        ge=1,
        le=32,
    )
    adaptive: bool = setting(
        False, "Search FB-FTL's masks against the final model, through every defence."
    )
    adaptive_steps: int = setting(
        50, "The adaptive attacker's steps in a restart.", ge=1, le=100_000
    )
    restarts: int = setting(4, "Its restarts, which take turns among four tactics.", ge=1, le=1000)
    passes: int = setting(5, "A3FL's passes in a round; its authors make 200.", ge=1, le=100_000)
    images: int = setting(128, "The images that A3FL tunes its patch on.", ge=1)
    options: dict[str, JsonValue] = setting({}, "Arguments for your own attack.")


class Defense(Section):
    aggregator: Annotated[str, _one_of(methods.AGGREGATORS)] = setting(
        "mean", "A built-in rule or an import path."
    )
    attackers: int | None = setting(
        None,
        "The f that a rule is told. Default: the attackers expected in a round, rounded up.",
        ge=0,
    )
    keep: int | None = setting(None, "Updates that Multi-Krum averages. Default: n - f.", ge=1)
    clip_norm: float | None = setting(None, "The clipping bound. Default: the median norm.", gt=0)
    noise: float | None = setting(
        None, "`clip`: the noise's deviation (default 0). `flame`: lambda (default 0.001).", ge=0
    )
    votes: int | None = setting(None, "RLR's threshold. Default: 40% of the updates.", ge=1)
    root_images: int = setting(100, "Public images in FLTrust's root set.", ge=1, le=1024)
    compare: Literal["updates", "weights"] = setting(
        "updates", "What FLAME clusters: `updates` or `weights`."
    )
    aggregator_options: dict[str, JsonValue] = setting({}, "Arguments for your own aggregator.")
    pretraining: Annotated[str, _one_of(methods.PRETRAINING, plug_in=False)] = setting(
        "none", "`none`, `kdk` or `robust`."
    )
    robust_epochs: int | None = setting(
        None, "Epochs against patches, after the plain ones. Default: as many.", ge=1, le=10_000
    )
    kdk_k: int | None = setting(None, "Classes in a KDk label. Default: FB-FTL's Table 7.", ge=2)
    kdk_epsilon: float | None = setting(
        None, "The mass that KDk moves. Default: FB-FTL's Table 7.", gt=0, lt=1
    )
    filter: Annotated[str, _one_of(methods.FILTERS)] = setting(
        "none", "`none`, `confidence` (RG-FedAvg), `calibrated`, or an import path."
    )
    confidence: float = setting(0.6, "RG-FedAvg's threshold.", ge=0, le=1)
    filter_options: dict[str, JsonValue] = setting({}, "Arguments for your own filter.")
    inference: Annotated[str, _one_of(methods.INFERENCE, plug_in=False)] = setting(
        "none", "`none` or `erase`."
    )
    false_alarms: float = setting(
        0.03, "The share of clean images that the eraser flags.", ge=0, le=0.5
    )
    detector_steps: int = setting(
        800, "The detector's training steps. 0 leaves it out of the filter.", ge=0, le=1_000_000
    )


class Evaluation(Section):
    triggered: int = setting(1000, "How many test images get the trigger, at most.", ge=1)
    lpips: bool = setting(False, "Report the triggers' LPIPS; downloads VGG16 (528 MB) once.")
    holdout: int = setting(
        0,
        "Score on this many images kept from the clients, not on the test part: for tuning.",
        ge=0,
    )


class Scenario(Section):
    seed: int = setting(0, "Decides every random draw.", ge=0)
    rounds: int = setting(10, "Federated rounds.", ge=1, le=MAX_ROUNDS)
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

    @property
    def pretrain_seed(self) -> int:
        return self.seed if self.pretrain.seed is None else self.pretrain.seed

    @property
    def attackers(self) -> int:
        return 0 if self.attack.name == "none" else self.clients.attackers

    @property
    def assumed_attackers(self) -> int:
        clients = self.clients
        expected = -(-clients.attackers * clients.sampled // clients.count)
        return expected if self.defense.attackers is None else self.defense.attackers

    @property
    def told_attackers(self) -> int | None:
        """The number of attackers that the aggregation rule is told, if it is told any."""
        rule = methods.AGGREGATORS.get(self.defense.aggregator)
        return self.assumed_attackers if rule and rule.told_attackers else None

    @property
    def attack_rounds(self) -> range:
        return range(self.attack.start, (self.attack.stop or MAX_ROUNDS) + 1)

    @property
    def erases(self) -> bool:
        return self.defense.inference == "erase"

    @property
    def uses_detector(self) -> bool:
        return self.erases or (
            self.defense.filter == "calibrated" and self.defense.detector_steps > 0
        )

    @property
    def uses_lpips(self) -> bool:
        in_loss = self.attack.name == "fb-ftl" and self.attack.variant != "plain-noise"
        return in_loss or (self.evaluation.lpips and self.attack.name != "none")
