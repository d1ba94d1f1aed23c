"""An ordinary Flower app on noisy striped images, whose size the run config sets."""

import time

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

server = ServerApp()
client = ClientApp()


class Net(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            *(nn.Conv2d(3, width, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(4)),
            *(nn.Flatten(), nn.Linear(64 * width, 8)),
        )


def examples(count: int, seed: int) -> TensorDataset:
    labels = torch.arange(count) % 8
    images = torch.randint(128, (count, 3, 32, 32), generator=torch.Generator().manual_seed(seed))
    images += 100 * (torch.arange(32) // 4 == labels[:, None])[:, None, :, None]
    return TensorDataset(images / 255, labels)


def load_test_set() -> TensorDataset:
    return examples(500, seed=1000)


@client.train()
def train(message: Message, context: Context) -> Message:
    net = Net(context.run_config["width"])
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    mine = examples(context.run_config["images"], context.node_config["partition-id"])
    optimiser = torch.optim.SGD(net.parameters(), 0.03)
    for images, labels in DataLoader(mine, 32, shuffle=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimiser.step()
    count = MetricRecord({"num-examples": len(mine)})
    content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": count})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    start = ArrayRecord(Net(context.run_config["width"]).state_dict())
    began = time.monotonic()
    FedAvg(fraction_evaluate=0.0, min_train_nodes=5).start(grid, start, num_rounds=3)
    print(f"federating took {time.monotonic() - began:.2f}", flush=True)
