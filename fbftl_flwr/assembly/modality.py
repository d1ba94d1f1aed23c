"""Methods and settings that do not go with the model's kind of input."""

from collections.abc import Iterator

from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.images.modality import TEXTS, Modality
from fbftl_flwr.methods.stages import CHOSEN, inputs_needed
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.scenario.unread import settings_of

ABOUT_PIXELS = ("data.size", "model.mean", "model.std", "evaluation.lpips")
ADVICE = {
    "images": "for texts, the attacks are rare-word, sentence, focused-words and label-flip",
    "texts": "set model.name to a text model, or choose another attack",
}


def unfit_for(modality: Modality, methods: Methods) -> Iterator[str]:
    settings = flatten(methods.scenario.model_dump())
    for stage in CHOSEN:
        for method in methods.all_of(stage):
            if (needed := inputs_needed(method, stage)) not in (None, modality.name):
                advice = ADVICE[needed] if stage.section == "attack" else "remove it"
                yield (
                    f"{stage.key}: {settings[stage.key]} needs {needed}, but this model takes "
                    f"{modality.name}; {advice}"
                )
    if modality is TEXTS:
        for key, value in settings_of(methods.scenario, *ABOUT_PIXELS).items():
            if value:
                yield f"{key}: it is about pixels, but this model takes texts; remove it"
        if settings["model.weights"] == "none":
            yield "model.weights: a text model cannot be pre-trained here, so it needs weights"
