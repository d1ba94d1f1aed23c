"""Our clients, with an attack of your own, in an app that has no scenario."""

from flwr.app import ArrayRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from stripe_attack import Stripe

from fbftl_flwr.attacks import Backdoor
from fbftl_flwr.clients import BenignClient, MaliciousClient
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.data.split import Split, split_dataset
from fbftl_flwr.evaluation.scorer import Scorer
from fbftl_flwr.evaluation.triggered import TriggeredTestSet
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.spec import ModelSpec
from fbftl_flwr.strategies import RobustFedAvg
from fbftl_flwr.training.learner import Learner, LocalSettings
from fbftl_flwr.training.reference import Reference
from fbftl_flwr.wire.records import from_record

server = ServerApp()
client = ClientApp()
BACKDOOR = Backdoor(Stripe(), target=0, poison_rate=0.3)


def setting() -> tuple[Split, Learner]:
    split = split_dataset(load_dataset("digits"), seed=0, public_share=0)
    model = build_model(ModelSpec("cnn3"), split.test.shape, classes=10)
    settings = LocalSettings(epochs=2, batch_size=16)
    return split, Learner(Reference(model, split.public), settings, frozen=False)


@client.train()
def train(message: Message, context: Context) -> Message:
    node = int(context.node_config["partition-id"])
    split, learner = setting()
    mine = split.private[node::5]
    if node < 2:
        return MaliciousClient(mine, learner, BACKDOOR, partition=node).train(message)
    return BenignClient(mine, learner, partition=node).train(message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    split, learner = setting()
    strategy = RobustFedAvg(fraction_evaluate=0.0, min_available_nodes=5)
    result = strategy.start(grid, ArrayRecord(learner.reference.model.state_dict()), num_rounds=4)
    probe = TriggeredTestSet(learner, split.test, BACKDOOR, count=300, seed=0)
    accuracy, success = Scorer(learner, split.test, probe).score(from_record(result.arrays))
    print(f"attack success: {success}\naccuracy: {accuracy.rate:.3f}")
