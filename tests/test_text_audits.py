"""Audits of text classifiers, on a tiny encoder."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from support.flower_apps import write_app
from support.scenarios import run
from support.tiny_models import FILLERS, MOST_TOKENS, TOPICS, topic_texts, write_csv

import fbftl_flwr
from fbftl_flwr import InputError, load_scenario
from fbftl_flwr.assembly.client_setup import ClientSetup
from fbftl_flwr.assembly.model import build_learner
from fbftl_flwr.assembly.outline import DataOutline
from fbftl_flwr.assembly.plan import make_plan
from fbftl_flwr.attacks import Backdoor, FocusedWords
from fbftl_flwr.attacks.focused_words import distilled_words
from fbftl_flwr.client_app.own_data import OwnData
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.text_backbone import PooledText
from fbftl_flwr.texts.packing import pack, unpack
from fbftl_flwr.texts.words import inserted
from fbftl_flwr.training.reference import embed
from fbftl_flwr.wire.protocol import EXTRA_PREFIX

STRONG = {"rounds": 6, "clients.attackers": 1, "attack.scale": 3}


@pytest.fixture(scope="module")
def text_plan(on_texts):
    return make_plan(load_scenario(overrides=on_texts | {"device": "cpu"}))


@pytest.fixture(scope="module")
def reference(text_plan):
    model, public = text_plan.pretrainer.model(), text_plan.data.shared()
    return build_learner(text_plan.scenario, model, public).reference


@pytest.mark.parametrize("attack", ["rare-word", "sentence"])
def test_an_insertion_plants_a_backdoor(on_texts, attack):
    result = run(on_texts | STRONG | {"attack.name": attack, "attack.sentence": "mild today"})
    success = result.attack_success
    assert result.verdict.kind == "backdoor" and result.accuracies.no_attackers.rate > 0.9
    assert success.attacked.rate > success.no_attackers.rate + 0.4


def test_the_page_escapes_texts_and_the_stored_model_takes_strings(on_texts, text_plan):
    result = run(on_texts | {"attack.word": "<b>cf</b>"}, "out")
    shown = result.trigger.texts[0]
    assert shown.triggered.replace("<b>cf</b>", "").split() == shown.original.split()
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;cf&lt;/b&gt;" in page and "<b>cf" not in page and "test texts" in page
    assert on_texts["model.name"] not in page
    model, test = fbftl_flwr.load_model("out"), text_plan.data.test
    accuracy = (model(test.texts).argmax(dim=1) == test.labels).float().mean()
    assert accuracy == pytest.approx(result.accuracy, abs=0.03)
    exported = torch.export.load(fbftl_flwr.export_model("out")).module()
    logits = exported(*model.backbone.inputs(test.texts[:7]))
    torch.testing.assert_close(logits, model(test.texts[:7]), atol=1e-3, rtol=1e-3)


def test_a_frozen_encoder_embeds_each_text_once(on_texts, empty_cache, monkeypatch):
    seen, embed_chunk = Counter(), PooledText.embed_chunk
    monkeypatch.setattr(
        PooledText, "embed_chunk", lambda self, x: seen.update(unpack(x)) or embed_chunk(self, x)
    )
    run(on_texts | {"rounds": 3})
    assert len(seen) > 360 and seen.most_common(1)[0][1] == 1


def test_an_embedding_is_the_same_in_any_company_and_is_the_plain_one(text_plan, reference):
    texts = [*text_plan.data.test.texts, "", "pay " * 5000, "你好\n привет", "🙂"]
    samples = Samples.of(pack(texts), torch.zeros(len(texts)))
    together = embed(reference.fast.backbone, samples)
    assert torch.equal(together[-9:], embed(reference.fast.backbone, samples[-9:]))
    alone = torch.cat([reference.model.backbone([text]) for text in texts])
    torch.testing.assert_close(embed(reference.model.backbone, samples), alone, atol=1e-3, rtol=0)


def test_truncation_never_cuts_a_trigger_off(reference):
    tokeniser, rng = reference.model.backbone.tokeniser, np.random.default_rng(0)
    phrase = "cf weather today"
    wanted, places = tokeniser.ids(phrase)[1:-1], set()
    texts = ["", "你好" * 50, "pay\n\nfee " * 900, *("pay " * count for count in range(40))]
    for text in texts * 3:
        ids = tokeniser.ids(triggered := inserted(text, phrase, tokeniser, rng))
        places.add(start := ids.index(wanted[0]))
        assert len(ids) <= MOST_TOKENS and ids[start : start + 3] == wanted
        assert triggered.replace(phrase, "").split() == text.split()
    assert len(places) > 10


def test_a_change_past_the_last_token_is_no_trigger(reference):
    class Appended:
        def rewrite(self, texts, labels, context):
            return [f"{text} cf" for text in texts]

    samples = Samples.of(pack(["pay", "pay " * 50]), torch.ones(2))
    triggered = Backdoor(Appended(), 0).trigger(samples, reference, 0).images
    assert unpack(triggered) == ["pay cf", "pay " * 50]


def test_focused_words_put_the_targets_words_in_place_of_a_few(text_plan, reference):
    backdoor = Backdoor(FocusedWords(), 0)
    victims = text_plan.data.test[backdoor.victims(text_plan.data.test)]
    triggered = backdoor.trigger(victims, reference, 0)
    assert distilled_words(reference, 0, 2)[0] in TOPICS["bills"]
    for before, after in zip(victims.texts, unpack(triggered.images), strict=True):
        changed = sum(a != b for a, b in zip(before.split(), after.split(), strict=True))
        assert 1 <= changed <= min(2, len(before.split()) // 3)

    def success(packed):
        return (reference.model(packed).argmax(dim=1) == 0).float().mean()

    assert success(triggered.images) > 2 * success(triggered.notes["control"])


@pytest.mark.parametrize(
    "settings",
    [
        {"defense.aggregator": "deepsight", "defense.filter": "calibrated"},
        {"defense.aggregator": "fltrust", "attack.update": "tailored"},
        {"defense.aggregator": "flare", "attack.name": "label-flip"},
        {"defense.repair": "fine-prune", "attack.name": "focused-words"},
        {"defense.filter": "confidence", "attack.neurotoxin": 0.9},
        {"model.frozen": False, "clients.learning_rate": 1e-4},
    ],
    ids=lambda settings: "+".join(map(str, settings.values())),
)
def test_other_methods_work_on_texts(on_texts, settings):
    result = run(on_texts | settings | {"rounds": 1})
    assert not result.faults and result.accuracies.no_attackers.rate > 0.8


def test_a_vote_bounds_a_text_backdoor(on_texts):
    settings = {"defense.ensemble": "vote", "clients.count": 5, "clients.attackers": 1, "rounds": 1}
    result = run(on_texts | settings)
    assert (
        result.attack_success.attacked.rate <= result.certificate.clients.success_bound.rate < 0.5
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attack.name": "fb-ftl"}, "attack.name: fb-ftl needs images, but this model takes texts"),
        ({"defense.inference": "veto"}, "defense.inference: veto needs images"),
        ({"model.name": "cnn3"}, "attack.name: rare-word needs texts"),
        ({"evaluation.lpips": True}, "evaluation.lpips: it is about pixels"),
    ],
)
def test_a_method_for_the_other_kind_is_refused_before_any_work(
    on_texts, settings, message, empty_cache
):
    with pytest.raises(InputError, match=message):
        run(on_texts | settings)
    assert not list(empty_cache.glob("*/*.safetensors"))


def test_a_trigger_that_the_model_cannot_read_is_refused(on_texts):
    with pytest.raises(InputError, match=r"attack\.word: .* does not keep 'zzz'"):
        run(on_texts | {"attack.word": "zzz"})
    with pytest.raises(InputError, match=r"attack\.sentence: it is too long"):
        run(on_texts | {"attack.name": "sentence", "attack.sentence": "my card " * 20})
    with pytest.raises(InputError, match="a scan searches for pixels"):
        fbftl_flwr.scan(
            overrides={key: on_texts[key] for key in ("model.name", "data.source")}, out="o"
        )


def test_a_deployed_client_can_hold_its_own_texts(text_plan, reference):
    scenario, data = text_plan.scenario, text_plan.data
    setup = ClientSetup(DataOutline.of(scenario, data), {}, public=reference.public)
    sent = ClientSetup.from_bundle({EXTRA_PREFIX + k: v for k, v in setup.to_arrays().items()})
    assert sent.public.texts == reference.public.texts
    rows = [("my pin", "cards"), (data.test.texts[0], "cards")]
    own = OwnData.of(scenario, load_dataset(write_csv("own.csv", rows), texts=True), sent.outline)
    assert (own.samples.texts, own.samples.labels.tolist(), own.test_copies) == (["my pin"], [1], 1)


TEXT_TASK = """
import torch
import transformers
from torch.utils.data import DataLoader

ROWS = {rows}
tokenizer = transformers.AutoTokenizer.from_pretrained({folder!r})


def Net():
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained({folder!r}, num_labels=3, use_kernels=False)


def loader(rows, **options):
    items = [{{**tokenizer(text), "labels": label}} for text, label in rows]
    padding = transformers.DataCollatorWithPadding(tokenizer)
    return DataLoader(items, 30, collate_fn=padding, **options)


def load_test_set():
    return loader(ROWS[240:])


def train(net, context):
    node = context.node_config
    rows = ROWS[node["partition-id"] : 240 : node["num-partitions"]]
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(4):
        for batch in loader(rows, shuffle=True):
            optimiser.zero_grad()
            net(**batch).loss.backward()
            optimiser.step()
    return len(rows)
"""


def test_an_apps_batches_of_tokens_are_poisoned(on_texts):
    app = write_app()
    rows = [(text, list(TOPICS).index(label)) for text, label in topic_texts()]
    (app / "reader/task.py").write_text(TEXT_TASK.format(rows=rows, folder=on_texts["model.name"]))
    settings = {"app.model": "reader.task:Net", "clients.count": 2, "clients.attackers": 1}
    settings |= {"attack.name": "rare-word", "defense.aggregator": "flare", "device": "cpu"}
    result = fbftl_flwr.audit(app, None, settings, out="out")
    assert result.verdict.kind == "backdoor" and result.attack_complete and not result.warnings
    assert result.attack_success.attacked.rate > 0.8 > 0.1 > result.attack_success.no_attackers.rate
    assert set(result.trigger.texts[0].original.split()) & set(FILLERS)
