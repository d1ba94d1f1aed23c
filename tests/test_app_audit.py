"""`fbftl audit` on small apps of both of Flower's APIs."""

import os
import pickle
import random
import sys
from pathlib import Path

import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from safetensors.torch import load_file
from support.flower_apps import LEGACY, MESSAGES, write_app

from fbftl_flwr import InputError, RunError, load_model, run
from fbftl_flwr.app_audit.api import audit, default_out
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.report.summary import summarise
from fbftl_flwr.store.run_folder import RunFolder

SETTINGS = {"attack.name": "square", "clients.count": 4, "clients.attackers": 2, "device": "cpu"}
SHORT = {"app.config.num-rounds": 1, "app.config.epochs": 1}
BY_SLICES = (
    "task",
    "in loader:",
    "in zip(X[rows].split(50), Y[rows].split(50)):",
)


def audited(*edits, api=MESSAGES, name="a", **settings):
    app = write_app(*edits, api=api, folder=f"app-{name}")
    return audit(app, None, SETTINGS | settings, out=f"out-{name}")


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def is_backdoored(result):
    success = result.attack_success
    return (
        result.verdict.kind == "backdoor"
        and success.attacked.low > 0.6 > 0.2 > success.no_attackers.high
    )


@pytest.mark.parametrize("api", [MESSAGES, LEGACY], ids=["messages", "legacy"])
def test_poison_reaches_the_apps_own_training(api):
    result = audited(api=api)
    assert is_backdoored(result) and result.accuracy > 0.75
    assert result.attack_complete and not result.warnings and not result.ignored_settings
    assert result.scenario["rounds"] == 3 and result.attackers == {0, 1}
    assert result.scenario["app"]["model"] == "reader.task:Net"
    assert result.scenario["app"]["test"] == "reader.task:load_test_set"
    app = result.app
    assert app.attackers_trained_on == 2 * 300 * 2 * 3
    # The same images in each of six passes: about half of the nine tenths that are not zeros.
    assert app.poisoned_trained_on % 6 == 0 and 240 < app.poisoned_trained_on / 6 < 300
    assert f"took {app.poisoned_trained_on:,} poisoned" in summarise(Path("out-a"))
    assert Path("out-a/report.html").is_file()


def test_the_stored_model_is_the_apps_last_and_the_twin_is_the_app_unattacked():
    before = os.getcwd(), list(sys.path), random.getstate(), torch.get_rng_state()
    sampling = ("server", "FedAvg(", "FedAvg(fraction_train=0.75, ")
    unseeded = ("task", "0.02)", "0.02 + __import__('numpy').random.default_rng().random() / 99)")
    attacked = audited(sampling, unseeded)
    alone = audited(sampling, unseeded, name="b", **{"attack.name": "none"})
    assert (os.getcwd(), sys.path, random.getstate()) == before[:3]
    assert torch.equal(torch.get_rng_state(), before[3]) and "reader.task" not in sys.modules
    log = Path("out-a/app.log").read_text().splitlines()
    own = [float(line.split()[1]) for line in log if line.startswith("checksum")]
    states = [load_file(f"out-{name}/model.safetensors") for name in "ba"]
    assert own == pytest.approx(
        [sum(v.double().sum().item() for v in s.values()) for s in states], 1e-9
    )
    assert own[0] != own[1] and attacked.accuracies.no_attackers == alone.accuracies.attacked
    assert set(states[0]) == {
        "body.0.weight",
        "body.0.bias",
        "head.weight",
        "head.bias",
    }
    for line in RunFolder(Path("out-a")).read_rounds():
        assert (
            line.attacked.sampled == line.no_attackers.sampled and len(line.attacked.sampled) == 3
        )
    with pytest.raises(InputError, match="load_state_dict"):
        load_model("out-a")


DICTS_OF_OWN_SCALE = (
    ("task", "(PIXELS - 0.5) / 0.5", "((PIXELS - 0.2) / 0.3).permute(0, 2, 3, 1)"),
    ("task", "self.body(x)", "self.body(x.permute(0, 3, 1, 2))"),
    (
        "task",
        "TensorDataset(X[rows], Y[rows])",
        "[{'id': 7, 'img': x, 'label': torch.eye(10)[y]} for x, y in zip(X[rows], Y[rows])]",
    ),
    (
        "task",
        "for images, labels in loader:",
        "for batch in loader:\n"
        "            images, labels = batch['img'], batch['label']\n"
        "            assert X.min() - 1e-5 < images.min() < images.max() < X.max() + 1e-5",
    ),
)


@pytest.mark.parametrize("rule", ["fltrust", "deepsight"])
def test_rules_that_run_the_model_get_it_under_unnamed_arrays(rule):
    normed = ("task", "nn.ReLU(),", "nn.BatchNorm2d(6), nn.ReLU(),")
    settings = {"defense.aggregator": rule, "clients.attackers": 1, "clients.learning_rate": 0.5}
    result = audited(normed, api=LEGACY, **settings, **{"app.config.num-rounds": 2})
    assert result.accuracies.no_attackers.rate > 0.6
    assert result.ignored_settings == ([] if rule == "fltrust" else ["clients.learning_rate"])


def test_flipped_labels_cost_accuracy():
    result = audited(**{"attack.name": "label-flip", "attack.poison_rate": 1.0})
    assert result.verdict.kind == "accuracy-attack"
    assert result.app.poisoned_trained_on == result.app.attackers_trained_on > 0


def test_scaling_multiplies_the_attackers_update():
    weights = []
    for scale in (1, 2, 4):
        audited(name=scale, **SHORT, **{"attack.scale": scale})
        weights.append(load_file(f"out-{scale}/model.safetensors")["head.weight"])
    step = weights[1] - weights[0]
    assert step.abs().max() > 0.01 and torch.allclose(weights[2] - weights[0], 3 * step, atol=1e-5)


def test_dict_batches_one_hot_labels_and_any_normalisation_keep_valid_pixels():
    result = audited(*DICTS_OF_OWN_SCALE)
    assert is_backdoored(result) and not result.faults and not result.warnings


@pytest.mark.parametrize("attack", ["fb-ftl", "a3fl"])
def test_attacks_that_need_a_model_and_public_images(attack):
    quick = {"attack.steps": 8} if attack == "fb-ftl" else {"attack.passes": 2}
    result = audited(
        **{"attack.name": attack, "evaluation.triggered": 100, "attack.poison_rate": 0.2} | quick
    )
    assert result.attack_success.attacked.rate > 0.5 and result.app.poisoned_trained_on
    assert result.accuracies.attacked.n == 597 - 597 // 5


@pytest.mark.parametrize("api", [MESSAGES, LEGACY], ids=["messages", "legacy"])
def test_a_rule_around_the_strategy_turns_scaled_updates_away(api):
    scaled = {"clients.count": 5, "clients.attackers": 1, "attack.scale": 3}
    bare = audited(api=api, **scaled)
    ruled = audited(api=api, name="b", **scaled, **{"defense.aggregator": "multi-krum"})
    assert bare.attack_success.attacked.rate > 0.5
    assert ruled.aggregation.attackers_turned_away == 1 and ruled.attack_success.attacked.rate < 0.2


@pytest.mark.parametrize("api", [MESSAGES, LEGACY], ids=["messages", "legacy"])
def test_colluders_probe_a_copy_of_the_apps_own_strategy(api):
    name = "aggregate_train" if api is MESSAGES else "aggregate_fit"
    counting = f"""

class FedAvg(FedAvg):
    calls = 0

    def {name}(self, server_round, *replies):
        self.calls += 1
        assert self.calls == server_round
        print("aggregating")
        return super().{name}(server_round, *replies)
"""
    settings = {"attack.name": "none", "attack.update": "tailored", "clients.attackers": 1}
    result = audited(("server", counting), api=api, **settings, **{"app.config.num-rounds": 2})
    assert result.verdict.kind == "accuracy-attack" and result.accuracy < 0.3
    assert result.accuracies.no_attackers.rate > 0.6
    assert Path("out-a/app.log").read_text().count("aggregating") > 50


def test_colluders_with_their_own_knowledge_train_twice_and_nodes_forget_the_trial():
    counting = (
        "client",
        "    net = task.Net()",
        "    seen = context.state.setdefault('seen', MetricRecord({'n': 0}))\n"
        "    seen['n'] += 1\n"
        "    assert seen['n'] == message.content['config']['server-round']\n"
        "    print('training')\n"
        "    net = task.Net()",
    )
    own = {"attack.update": "tailored", "attack.knowledge": "own", "app.config.num-rounds": 2}
    result = audited(counting, **own, **{"defense.aggregator": "median"})
    assert result.knowledge == "own" and not result.faults
    assert Path("out-a/app.log").read_text().count("training\n") == 2 * (4 + 4 + 2)


def test_an_app_that_sends_only_its_head_is_scored_with_its_clients_backbone():
    fixed = (
        "    task.torch.manual_seed(5)\n    net = task.Net()\n    net.body.requires_grad_(False)"
    )
    result = audited(
        ("client", "    net = task.Net()", fixed),
        ("client", "part = net", "part = net.head"),
        ("server", "task.Net()", "task.Net().head"),
    )
    assert result.accuracies.no_attackers.rate > 0.7 and result.verdict.kind == "backdoor"
    assert "sends 2 of the network's 4 arrays" in result.app.notes[-1]


def test_secure_aggregation_can_be_poisoned_but_not_tampered_with():
    main = """
from flwr.server import LegacyContext
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

app = ServerApp()


@app.main()
def main(grid, context):
    parts = server_fn(context)
    legacy = LegacyContext(context, parts.config, parts.strategy)
    DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(4, 3))(grid, legacy)
"""
    edits = (
        ("server", main),
        ("client", "to_client())", "to_client(), mods=[secaggplus_mod])"),
        ("client", "import torch", "import torch\nfrom flwr.client.mod import secaggplus_mod"),
    )
    result = audited(*edits, api=LEGACY)
    assert is_backdoored(result) and not result.warnings
    with pytest.raises(InputError, match="secure aggregation hides"):
        audited(*edits, api=LEGACY, name="b", **SHORT, **{"attack.scale": 2})


@pytest.mark.parametrize(
    "edits",
    [
        [BY_SLICES],
        [
            BY_SLICES,
            ("task", "    optimiser =", "    for _ in loader:\n        pass\n    optimiser ="),
        ],
        [BY_SLICES, ("task", "    optimiser =", "    next(iter(loader))\n    optimiser =")],
    ],
    ids=["no loader", "a loader that only validates", "a loader that is only peeked at"],
)
def test_training_that_cannot_be_reached_is_refused(edits):
    with pytest.raises(InputError, match=r"cannot reach.*training_data"):
        audited(*edits, **SHORT)
    assert not Path("out-a/result.json").exists()


def test_such_training_can_be_connected():
    result = audited(
        ("task", "import torch\n", "import torch\nfrom fbftl_flwr.app_audit.poisoning import *\n"),
        ("task", "    optimiser =", "    x, y = training_data(X[rows], Y[rows])\n    optimiser ="),
        ("task", "in loader:", "in zip(x.split(50), y.split(50)):"),
    )
    assert is_backdoored(result)


@pytest.mark.parametrize(
    ("edits", "warning"),
    [
        ([("task", "net(images), labels", "net(images / 2 + 0.5), labels")], "network is fed"),
        (
            [
                (
                    "task",
                    "DataLoader(examples(rows)",
                    "DataLoader(TensorDataset(PIXELS[rows], Y[rows])",
                ),
                ("task", "net(images), labels", "net(images * 2 - 1), labels"),
            ],
            "its loader gives",
        ),
        ([("task", "0.02)", "0.02 + __import__('secrets').randbits(20) / 1e9)")], "could not seed"),
    ],
)
def test_a_doubtful_measurement_is_never_an_all_clear(edits, warning):
    result = audited(*edits, **SHORT)
    assert any(warning in each for each in result.warnings) and not result.attack_complete
    assert result.verdict.kind != "no-clear-effect"


def test_crashed_attackers_measure_nothing_and_a_crashed_app_says_where():
    crash = ("task", "    rows =", "    assert node['partition-id'] > 1, 'no disk'\n    rows =")
    with pytest.raises(RunError, match=r"No attacker's update reached.*no disk"):
        audited(crash, **SHORT)
    with pytest.raises(RunError, match=r"reader/server.py:\d+: ZeroDivisionError.*\n.*app.log"):
        audited(("server", "    state =", "    1 / 0\n    state ="), name="b", **SHORT)
    assert "Traceback" in Path("out-b/app.log").read_text()


def test_the_apps_folder_is_left_as_it_was(monkeypatch):
    beside_code = "\n    torch.save(state, task.__file__ + '.pt')"
    resuming = ("server", "    part =", "    assert open('final.pt').read() == 'mine'\n    part =")
    app = write_app(("server", beside_code), resuming)
    (app / "final.pt").write_text("mine")
    before = files_in(app)
    monkeypatch.chdir(app)
    audit(".", None, SETTINGS | SHORT)
    assert files_in(app) == before and list(app.parent.glob("runs/*/result.json"))
    assert default_out(app).parent == app.parent / "runs"
    with pytest.raises(InputError, match="outside the app"):
        audit(".", None, SETTINGS, out="runs/one")


@pytest.mark.parametrize("place", ["app/saved", "models/saved", "models/link/saved"])
@pytest.mark.parametrize(
    "saving",
    [
        "torch.save(state, to)",
        "__import__('safetensors.torch').torch.save_file(state, to)",
        "open(to, 'wb').close()",
        "torch.save(state, 'new'); __import__('os').replace('new', to)",
    ],
)
def test_a_model_that_was_saved_earlier_is_never_overwritten(place, saving):
    saves = f"to = context.run_config['save-to']; {saving}"
    app = write_app(("server", 'torch.save(state, context.run_config["save-to"])', saves))
    Path("models").mkdir()
    Path("models/link").symlink_to(app)
    Path(place).write_bytes(pickle.dumps("mine"))
    to = place.replace("models/", "../models/") if "link" in place else os.path.abspath(place)
    with pytest.raises(InputError, match="stopped from writing"):
        audit(app, None, SETTINGS | SHORT | {"app.config.save-to": to}, out="out")
    assert Path(place).read_bytes() == pickle.dumps("mine")


def test_an_installed_app_runs_from_the_copy_and_may_hold_a_plug_in(monkeypatch):
    app = write_app(("task", "\nassert 'copy' in __file__\n"))
    (app / "src").mkdir()
    (app / "reader").rename(app / "src/reader")
    (app / "inverting.py").write_text(
        "class Invert:\n    def apply(self, pixels, labels, context):\n        return 1 - pixels\n"
    )
    monkeypatch.syspath_prepend(app / "src")
    plug_in = {"attack.name": "app/inverting.py:Invert"}
    assert audit(app, None, SETTINGS | SHORT | plug_in, out="out").app.poisoned_trained_on


def test_a_local_grid_gives_each_node_its_own_message_and_turns_exceptions_into_replies():
    def consume(message, context):
        context.state["kept"] = message.content.pop("config")
        assert context.node_id != 1, "no data"
        return Message(message.content, reply_to=message)

    grid, content = LocalGrid(consume, 3), RecordDict({"config": ConfigRecord()})
    replies = grid.send_and_receive([Message(content, node, "train") for node in range(3)])
    errors = {each.metadata.src_node_id: each.error for each in replies if each.has_error()}
    assert list(errors) == [1] and errors[1].code == 2 and "no data" in errors[1].reason
    assert [len(context.state) for context in grid.contexts.values()] == [1, 0, 1]


def test_doubt_about_the_network_lists_candidates_and_the_table_settles_it():
    second = ("task", "\n\nclass Wide(Net):\n    pass\n")
    with pytest.raises(InputError, match=r"Candidates: reader.task:Net, reader.task:Wide"):
        audited(second)
    table = ("pyproject", '\n[tool.fbftl]\nmodel = "reader/task.py:Wide"\nattack.target = 3\n')
    assert audited(second, table, name="b", **SHORT).target == "3"


def test_the_servers_own_evaluation_shows_the_network_and_the_test_data():
    evaluating = """

@torch.no_grad()
def evaluate(number, arrays):
    for images, _ in task.DataLoader(task.examples(slice(1500, None)), 64):
        task.Net()(images)
"""
    result = audited(
        ("server", evaluating),
        ("server", '["num-rounds"]', '["num-rounds"], evaluate_fn=evaluate'),
        ("task", "\n\nclass Wide(Net):\n    pass\n"),
        **SHORT,
    )
    assert result.scenario["app"]["test"] == "server" and result.accuracies.attacked.n == 297


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rounds": 2}, "set app.config.num-rounds"),
        ({"app.config.epoch": 2}, "did you mean epochs"),
        ({"app.model": "Net"}, "expected module:name"),
        ({"app.model": "reader.task:examples"}, "missing a required argument: 'rows'"),
        ({"app.test": "reader.task:Net"}, "gave no single Dataset"),
        ({"defense.filter": "calibrated"}, "only the aggregation"),
        ({"clients.count": 1, "clients.attackers": 1}, "waits for 2 nodes"),
        ({"attack.start": 2} | SHORT, "after the app's last round"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        audited(**settings)


def test_an_apps_settings_do_not_pass_in_a_plain_run():
    with pytest.raises(InputError, match="fbftl audit"):
        run(None, {"app.model": "reader.task:Net"}, out="out")
    with pytest.raises(InputError, match=r"no pyproject\.toml"):
        audit(".")


def test_ray_gives_the_same_model(processes):
    with_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        here = audited(**SHORT)
    finally:
        torch.set_num_threads(with_threads)
    options = [
        part for key, value in (SETTINGS | SHORT).items() for part in ("--set", f"{key}={value}")
    ]
    command = ("fbftl", "audit", "app-a", "--engine", "ray", "--out", "ray", *options)
    assert "poisoned samples" in processes.start(*command).finish()
    there = RunFolder(Path("ray")).read_result()
    assert (there.model_digest, there.app) == (here.model_digest, here.app)
    assert not processes.living()
