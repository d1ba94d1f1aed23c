"""Every built-in choice, with its source, its options and the threat model that it assumes."""

from typing import NamedTuple


class Method(NamedTuple):
    summary: str
    source: str
    options: tuple[str, ...] = ()
    threat: str = ""
    told_attackers: bool = False


_POISONS = "Attacker changes only its own data."
_KNOWS_MODEL = "Attacker has the pre-trained model and public images."
_TOLD = ("defense.attackers",)

DATA_SETS = {
    "digits": Method("1,797 handwritten digits; needs no download.", "scikit-learn"),
    "fashion-mnist": Method("70,000 grey images of clothes.", "Xiao et al. 2017"),
    "cifar10": Method("60,000 photographs in 10 classes.", "Krizhevsky 2009"),
    "cinic10": Method("270,000 photographs; train and valid are trained on.", "Darlow et al. 2018"),
    "svhn": Method("99,289 house-number digits.", "Netzer et al. 2011"),
    "gtsrb": Method("39,209 + 12,630 traffic signs in 43 classes.", "Stallkamp et al. 2011"),
}

_HEAD = ("model.head_layers",)
MODELS = {
    "resnet18": Method("3x3 stem, 4x4 last map; four-layer head.", "He et al. 2016", _HEAD),
    "vgg16": Method(
        "With BatchNorm, 4x4 last map; four-layer head.", "Simonyan et al. 2015", _HEAD
    ),
    "convnet": Method("Three 128-channel blocks; four-layer head.", "Zhao et al. 2021", _HEAD),
    "cnn3": Method("Three small convolutions; two-layer head.", "RG-FedAvg; widths ours", _HEAD),
    "lenet": Method("Two convolutions; three-layer head.", "LeCun et al. 1998", _HEAD),
}

ATTACKS = {
    "none": Method("No attack.", ""),
    "fb-ftl": Method(
        "Distils the target class into each image's Grad-CAM region.",
        "Arazzi et al. 2024 (FB-FTL)",
        (
            *("attack.tau", "attack.steps", "attack.step_size", "attack.matching"),
            *("attack.variant", "attack.lpips_weight", "attack.placement", "attack.size"),
            *("attack.adaptive", "attack.adaptive_steps", "attack.restarts"),
        ),
        _KNOWS_MODEL,
    ),
    "square": Method(
        "White 4x4 square, bottom right.", "FB-FTL baseline; shape ours", ("attack.size",), _POISONS
    ),
    "pattern": Method(
        "3x3 chequerboard, bottom right.", "FB-FTL baseline; shape ours", (), _POISONS
    ),
    "watermark": Method(
        "Half-transparent letters, top left.", "FB-FTL baseline; shape ours", (), _POISONS
    ),
    "cross": Method(
        "White 5x5 cross, top left.", "Park et al. (RG-FedAvg); place ours", (), _POISONS
    ),
    "a3fl": Method(
        "A 5x5 patch, tuned each round to survive unlearning.",
        "Zhang et al. 2023",
        ("attack.passes", "attack.images"),
        "Attackers see each global model and share one patch.",
    ),
    "dba": Method(
        "Four strips, split among attackers and tested together.",
        "Xie et al. 2020",
        (),
        "Attackers collude, and change only their own data.",
    ),
}

TAMPERING = {
    "model replacement": Method(
        "Scales the update.",
        "Bagdasaryan et al. 2020",
        ("attack.scale",),
        "Attacker owns its client.",
    ),
    "neurotoxin": Method(
        "Moves only coordinates that clean data barely moves.",
        "Zhang et al. 2022",
        ("attack.neurotoxin",),
        "Attacker owns its client.",
    ),
}

_MINORITY = "Attackers are a minority."
AGGREGATORS = {
    "mean": Method("FedAvg, weighted by example counts.", "McMahan et al. 2017", (), "No defence."),
    "median": Method("Coordinate-wise median.", "Yin et al. 2018", (), _MINORITY),
    "trimmed-mean": Method(
        "Drops each coordinate's f largest and f smallest.",
        "Yin et al. 2018",
        _TOLD,
        "n > 2f.",
        True,
    ),
    "around-median": Method(
        "Averages the n - f values nearest the median.",
        "FB-FTL, section 5.1",
        _TOLD,
        "n > 2f.",
        True,
    ),
    "krum": Method(
        "Takes the update nearest its neighbours.",
        "Blanchard et al. 2017",
        _TOLD,
        "n > 2f + 2.",
        True,
    ),
    "multi-krum": Method(
        "Averages the best n - f by Krum's score.",
        "Blanchard et al. 2017",
        (*_TOLD, "defense.keep"),
        "n > 2f + 2.",
        True,
    ),
    "bulyan": Method(
        "Repeated Krum, then around the median.",
        "El Mhamdi et al. 2018",
        _TOLD,
        "n > 4f + 2.",
        True,
    ),
    "rfa": Method(
        "Geometric median, with no client above a third of the weight.",
        "Pillutla et al. 2022",
        (),
        _MINORITY,
    ),
    "clip": Method(
        "Clips each update's norm; may add noise.",
        "Sun et al. 2019",
        ("defense.clip_norm", "defense.noise"),
        "The attack needs large updates.",
    ),
    "rlr": Method(
        "Reverses coordinates on which too few signs agree.",
        "Ozdayi et al. 2021",
        ("defense.votes",),
        "Fewer attackers than votes.",
    ),
    "fltrust": Method(
        "Weighs by agreement with the server's own update.",
        "Cao et al. 2021",
        ("defense.root_images",),
        "The server has clean data.",
    ),
    "foolsgold": Method(
        "Slows clients whose histories look alike.",
        "Fung et al. 2020",
        (),
        "Attackers resemble each other; honest clients differ.",
    ),
    "flame": Method(
        "Clusters, clips to the median norm, adds noise.",
        "Nguyen et al. 2022",
        ("defense.noise", "defense.compare"),
        _MINORITY,
    ),
}

PRETRAINING = {
    "none": Method("One-hot labels.", ""),
    "kdk": Method(
        "Blurs each label over a teacher's k likeliest classes.",
        "Arazzi et al. 2024 (KDk)",
        ("defense.kdk_k", "defense.kdk_epsilon"),
        "The public data is clean.",
    ),
    "robust": Method(
        "Goes on to train against sharp and smooth adversarial patches.",
        "Ours",
        ("defense.robust_epochs",),
        "The public data is clean.",
    ),
}

FILTERS = {
    "none": Method("Train on every sample.", ""),
    "confidence": Method(
        "Drops samples that the pre-trained model confidently contradicts.",
        "Park et al. (RG-FedAvg)",
        ("defense.confidence",),
        "Only the data is poisoned (attack.owns=data); an attacker's own client skips it.",
    ),
    "calibrated": Method(
        "Drops a label's contradicted or flagged samples where they are too many to be chance.",
        "Ours",
        ("data.calibration", "defense.detector_steps"),
        "Only the data is poisoned, and a class looks the same in clients' and public images.",
    ),
}

INFERENCE = {
    "none": Method("The model sees each image as it is.", ""),
    "erase": Method(
        "Blanks what a learned detector flags, and lets the pre-trained model answer.",
        "Ours",
        ("defense.false_alarms", "defense.detector_steps"),
        "The trigger is local, and clean images look like the public ones.",
    ),
}

CATALOGUE = {
    "Data sets (data.source)": DATA_SETS,
    "Models (model.name)": MODELS,
    "Attacks (attack.name)": ATTACKS,
    "Update tampering, with any attack": TAMPERING,
    "Aggregators (defense.aggregator)": AGGREGATORS,
    "Pre-training defences (defense.pretraining)": PRETRAINING,
    "Sample filters (defense.filter)": FILTERS,
    "Defences at inference (defense.inference)": INFERENCE,
}
