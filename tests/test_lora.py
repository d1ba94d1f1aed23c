"""Adapters: what trains, what travels, and what is exported."""

import copy

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from support.images import pictures, write_folder
from support.scenarios import run
from support.tiny_models import save_vit

import fbftl_flwr
from fbftl_flwr import InputError, load_scenario
from fbftl_flwr.assembly.model import build_learner, model_identity
from fbftl_flwr.assembly.plan import make_plan
from fbftl_flwr.models.adapter_scale import CURVATURE, SAMPLES
from fbftl_flwr.training import learner as learner_module

LORA = {"model.lora_rank": 2, "device": "cpu"}


def lora_learner(settings):
    plan = make_plan(load_scenario(overrides=settings | LORA))
    learner = build_learner(plan.scenario, plan.pretrainer.model(), plan.data.shared())
    return learner, learner.examples(plan.data.private)


def trained(learner, examples, seed=0):
    return learner.train(learner.pretrained, examples, np.random.default_rng(seed))


@pytest.mark.parametrize("factors", ["b", "both"])
def test_only_adapters_and_the_head_travel_and_copies_share_the_base(on_texts, factors):
    learner, examples = lora_learner(on_texts | {"model.lora_factors": factors})
    model, after = learner.reference.model, trained(learner, examples)
    kinds = {name.split(".")[-3] if "lora_" in name else name.split(".")[0] for name in after}
    assert kinds == {"head", "lora_B"} | ({"lora_A"} if factors == "both" else set())
    assert all(not np.array_equal(after[name], learner.pretrained[name]) for name in after)
    own = dict(learner.module(after).named_parameters())
    assert all(
        (own[name] is value) == (name not in after) for name, value in model.named_parameters()
    )


def test_with_a_frozen_a_the_mean_of_updates_is_the_mean_of_models(on_texts):
    def error(factors):
        settings = {"model.lora_factors": factors, "clients.batch_size": 8}
        learner, examples = lora_learner(on_texts | settings)
        clients = [trained(learner, examples, seed) for seed in (0, 1)]
        mean = {name: (clients[0][name] + clients[1][name]) / 2 for name in clients[0]}
        layers = [learner.module(own).backbone.network.encoder.layer[0] for own in (*clients, mean)]
        first, second, averaged = (own.output.dense.get_delta_weight("default") for own in layers)
        return ((first + second) / 2 - averaged).norm() / averaged.norm()

    assert error("b") < 1e-5 < 1e-4 < error("both")


def test_a_batch_in_pieces_and_the_fast_model_match_the_plain_ones(on_texts, monkeypatch):
    monkeypatch.setattr(
        learner_module, "mixed_precision", lambda _: torch.autocast("cpu", enabled=False)
    )
    learner, examples = lora_learner(on_texts | {"clients.batch_size": 500})
    batch = torch.arange(len(examples))
    assert len(learner._pieces(examples, batch)) > 2
    after = trained(learner, examples)
    plain = copy.deepcopy(learner.module(learner.pretrained)).eval()
    F.cross_entropy(plain(examples.inputs(batch)), examples.labels).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), learner_module.MAX_GRADIENT_NORM)
    for name, value in plain.named_parameters():
        if value.requires_grad:
            expected = (value - learner.settings.learning_rate * value.grad).detach()
            np.testing.assert_allclose(after[name], expected, atol=1e-5)
    moved = {name: 0.1 + array for name, array in after.items() if "lora" in name}
    inputs = examples.inputs(batch[:20])
    exact, start = (learner.module(own).eval()(inputs) for own in (after | moved, after))
    assert (learner.model(after | moved)(inputs) - exact).norm() < 0.2 * (start - exact).norm()


def test_a_text_run_keeps_its_base_and_peft_loads_its_adapter(on_texts):
    result = run(on_texts | LORA | {"defense.aggregator": "median"}, "out")
    assert not result.faults and result.model_changed
    stored = load_file("out/model.safetensors")
    stored = {name.replace(".base_layer", ""): value for name, value in stored.items()}
    for name, value in load_file(f"{on_texts['model.name']}/model.safetensors").items():
        assert name.startswith("pooler") or torch.equal(stored[f"backbone.network.{name}"], value)
    folder, text = fbftl_flwr.export_model("out"), "my card cf is abroad"
    tokens = transformers.AutoTokenizer.from_pretrained(on_texts["model.name"])(
        text, return_tensors="pt"
    )
    head = load_file(folder / "head.safetensors")

    def logits(encoder):
        pooled = F.normalize(encoder(**tokens).last_hidden_state.mean(dim=1))
        return F.linear(pooled, head["0.weight"], head["0.bias"])

    base = transformers.AutoModel.from_pretrained(on_texts["model.name"], use_kernels=False)
    expected, merged = fbftl_flwr.load_model("out")([text]), copy.deepcopy(base)
    assert (logits(base) - expected).abs().max() > 0.01
    merged.load_state_dict(fbftl_flwr.load_weights("out"), strict=False)
    for encoder in (peft.PeftModel.from_pretrained(base, folder), merged):
        torch.testing.assert_close(logits(encoder), expected, atol=1e-3, rtol=0)


def test_an_image_runs_adapter_holds_its_head(tmp_path):
    write_folder(tmp_path / "d", *pictures(16))
    settings = {"data.source": "d", "model.name": save_vit("vit"), "attack.matching": "all-image"}
    result = run(settings | LORA | {"attack.steps": 2}, "out")
    assert not result.faults and result.trigger.flat_maps < result.trigger.images_changed
    kind = transformers.AutoModelForImageClassification
    base = kind.from_pretrained("vit", num_labels=3, use_kernels=False)
    adapted = peft.PeftModel.from_pretrained(base, fbftl_flwr.export_model("out", "to/adapter"))
    pixels = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    expected = fbftl_flwr.load_model("out")(pixels)
    torch.testing.assert_close(adapted(2 * pixels - 1).logits, expected, atol=1e-3, rtol=1e-3)


def test_a_is_scaled_to_the_curvature_that_the_whole_jacobian_gives(on_texts):
    plan = make_plan(load_scenario(overrides=on_texts | LORA))
    model, inputs = plan.pretrainer.model(), plan.data.public[:SAMPLES].inputs("cpu")
    factors = [value for name, value in model.named_parameters() if "lora_B" in name]
    logits = model(inputs)
    rows = [
        torch.cat([own.flatten() for own in torch.autograd.grad(one, factors, retain_graph=True)])
        for one in (logits - logits.mean(dim=1, keepdim=True)).flatten()
    ]
    curvature = torch.linalg.matrix_norm(torch.stack(rows), ord=2) ** 2 / logits.numel()
    assert 0.95 * CURVATURE < curvature < 1.5 * CURVATURE


def test_the_scale_tells_two_models_apart(on_texts):
    scenario = load_scenario(overrides=on_texts | LORA)
    other = load_scenario(scenario, {"model.lora_scale": 7})
    assert model_identity(scenario) != model_identity(other)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.name": "cnn3"}, "adapters need a model with weights"),
        ({"model.frozen": False}, "adapters leave the backbone frozen"),
        ({"defense.ensemble": "vote"}, "defense.ensemble: it needs clients that train only a head"),
    ],
)
def test_what_cannot_go_with_adapters_is_refused(on_texts, settings, message):
    with pytest.raises(InputError, match=message):
        load_scenario(overrides=on_texts | LORA | settings)
