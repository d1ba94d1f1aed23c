"""Flower's PyTorch quick start, with a frozen backbone. `bench_frozen` prepares its folder."""

import time
from functools import cache
from pathlib import Path

import torch
from eager import Pictures, Plain, accuracy, train_epoch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.spec import ModelSpec

server = ServerApp()
client = ClientApp()


@cache
def pictures(folder: str, name: str) -> Pictures:
    return Pictures(**load_file(Path(folder, f"{name}.safetensors")))


def network(arrays: ArrayRecord) -> Plain:
    model = Plain(build_model(ModelSpec("resnet18"), (3, 32, 32), 10))
    model.load_state_dict(arrays.to_torch_state_dict())
    model.backbone.requires_grad_(False)
    return model.eval()  # Keeps BatchNorm frozen too.


@client.train()
def train(message: Message, context: Context) -> Message:
    model = network(message.content["arrays"])
    mine = pictures(context.run_config["folder"], str(context.node_config["partition-id"]))
    train_epoch(
        model, DataLoader(mine, 64, shuffle=True), torch.optim.SGD(model.head.parameters(), 0.1)
    )
    content = {"arrays": ArrayRecord(model.state_dict())}
    content["metrics"] = MetricRecord({"num-examples": len(mine)})
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    folder = context.run_config["folder"]

    def evaluate(number: int, arrays: ArrayRecord) -> None:
        score = accuracy(network(arrays), pictures(folder, "test")) if number else 0
        print(f"evaluated {number} {score} {time.monotonic()}", flush=True)

    start = ArrayRecord(load_file(Path(folder, "model.safetensors")))
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=10)
    strategy.start(grid, start, num_rounds=3, evaluate_fn=evaluate)
