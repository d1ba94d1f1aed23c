"""The server pre-trains; Flower's own FedAvg then sees, and sends, only the head."""

from collections import OrderedDict

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from torch import nn

from fbftl_flwr.clients import backbone_mod
from fbftl_flwr.strategies import FrozenBackbone, Pretraining
from fbftl_flwr.training.pretrain import Schedule, fit

server = ServerApp()
client = ClientApp(mods=[backbone_mod])
DIGITS = load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.data / 16).float(), torch.tensor(DIGITS.target)
TEST, PUBLIC, PRIVATE = torch.arange(len(LABELS)).tensor_split([300, 1000])


def network(arrays: ArrayRecord | None = None) -> nn.Sequential:
    backbone = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
    model = nn.Sequential(OrderedDict(backbone=backbone, head=nn.Linear(64, 10)))
    if arrays is not None:
        model.load_state_dict(arrays.to_torch_state_dict())
    return model


def pretrain(arrays: ArrayRecord) -> ArrayRecord:
    model, images = network(arrays), IMAGES[PUBLIC]
    fit(model, lambda batch, rng: images[batch], LABELS[PUBLIC], Schedule(epochs=20), seed=0)
    return ArrayRecord(model.state_dict())


@client.train()
def train(message: Message, context: Context) -> Message:
    """It loads and returns the whole model; the mod adds the backbone and takes it out again."""
    mine = PRIVATE[int(context.node_config["partition-id"]) :: 5]
    model = network(message.content.array_records["arrays"])
    head_optimiser = torch.optim.SGD(model.head.parameters(), lr=0.1)
    nn.functional.cross_entropy(model(IMAGES[mine]), LABELS[mine]).backward()
    head_optimiser.step()
    reply = {"arrays": ArrayRecord(model.state_dict())}
    reply["metrics"] = MetricRecord({"num-examples": len(mine)})
    return Message(RecordDict(reply), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    stock = FedAvg(fraction_evaluate=0.0, min_train_nodes=5)
    strategy = Pretraining(FrozenBackbone(stock, frozen="backbone."), pretrain)
    result = strategy.start(grid, ArrayRecord(network().state_dict()), num_rounds=3)
    predicted = network(result.arrays)(IMAGES[TEST]).argmax(dim=1)
    print(f"accuracy: {(predicted == LABELS[TEST]).float().mean():.3f}")
