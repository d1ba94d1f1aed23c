"""What a run's result depends on besides its settings: the content of its data, and its code."""

from fbftl_flwr.assembly.model import model_identity
from fbftl_flwr.assembly.plan import Plan
from fbftl_flwr.disk.code_digest import PACKAGE, code_digest
from fbftl_flwr.disk.hashing import digest_arrays, digest_of
from fbftl_flwr.methods.stages import CHOSEN
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.store.origin import CODE, DATA, SPLIT, Origin


def origin_of(plan: Plan) -> Origin:
    scenario, data = plan.scenario, plan.data
    apps = (f"{PACKAGE}.server_app.audit", f"{PACKAGE}.client_app")
    origin: Origin = {
        CODE: code_digest(*apps, without=("report", "evaluation.gallery")),
        DATA: digest_of(data.classes, data.source_digest),
        SPLIT: data.split_digest,
        "model.name": model_identity(scenario),
    }
    if scenario.model.resolved_weights != "none":
        # A new head depends on the seed, and is not among the user's weights.
        model = plan.pretrainer.initial
        origin["model.weights"] = digest_arrays(
            to_arrays(model if model.trained_head else model.backbone)
        )
    return origin | {stage.key: plan.methods.code_digest(stage) for stage in CHOSEN}
