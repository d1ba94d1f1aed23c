"""Small Flower apps on handwritten digits, written into a folder as a user's would be."""

from pathlib import Path

PROJECT = """
[project]
name = "digit-reader"
version = "1.0.0"

[tool.flwr.app]
publisher = "tests"

[tool.flwr.app.components]
serverapp = "reader.server:app"
clientapp = "reader.client:app"

[tool.flwr.app.config]
num-rounds = 3
epochs = 2
save-to = "final.pt"
"""

TASK = """
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

digits = load_digits()
PIXELS = (torch.tensor(digits.images).float()[:, None] * 255 / 16).round() / 255
PIXELS = F.pad(PIXELS, (0, 4, 0, 4))
X, Y = (PIXELS - 0.5) / 0.5, torch.tensor(digits.target)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 6, 3, stride=2), nn.ReLU(), nn.Dropout(0.05))
        self.head = nn.Linear(150, 10)

    def forward(self, x):
        return self.head(self.body(x).flatten(1))


def examples(rows):
    return TensorDataset(X[rows], Y[rows])


def load_test_set():
    return examples(slice(1200, None))


def train(net, context):
    node = context.node_config
    rows = slice(node["partition-id"], 1200, node["num-partitions"])
    loader = DataLoader(examples(rows), 50, shuffle=True)
    optimiser = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(context.run_config["epochs"]):
        for images, labels in loader:
            optimiser.zero_grad()
            F.cross_entropy(net(images), labels).backward()
            optimiser.step()
    return len(loader.dataset)
"""

MESSAGES = {
    "client": """
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from reader import task

app = ClientApp()


@app.train()
def train(message, context):
    net = task.Net()
    part = net
    part.load_state_dict(message.content["arrays"].to_torch_state_dict())
    count = MetricRecord({"num-examples": task.train(net, context)})
    content = RecordDict({"arrays": ArrayRecord(part.state_dict()), "metrics": count})
    return Message(content, reply_to=message)
""",
    "server": """
import torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from reader import task

app = ServerApp()


@app.main()
def main(grid, context):
    part = task.Net()
    strategy = FedAvg(fraction_evaluate=0.0)
    result = strategy.start(grid, ArrayRecord(part.state_dict()), context.run_config["num-rounds"])
    state = result.arrays.to_torch_state_dict()
    torch.save(state, context.run_config["save-to"])
    print("checksum", sum(value.double().sum().item() for value in state.values()))
""",
}

LEGACY = {
    "client": """
import torch
from flwr.client import ClientApp, NumPyClient
from reader import task


class Client(NumPyClient):
    def __init__(self, context):
        self.own = context

    def fit(self, parameters, config):
        net = task.Net()
        net.load_state_dict(dict(zip(net.state_dict(), map(torch.tensor, parameters))))
        count = task.train(net, self.own)
        return [value.numpy() for value in net.state_dict().values()], count, {}


app = ClientApp(lambda context: Client(context).to_client())
""",
    "server": """
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from reader import task


def server_fn(context):
    start = ndarrays_to_parameters([v.numpy() for v in task.Net().state_dict().values()])
    strategy = FedAvg(fraction_evaluate=0.0, initial_parameters=start)
    rounds = ServerConfig(context.run_config["num-rounds"])
    return ServerAppComponents(strategy=strategy, config=rounds)


app = ServerApp(server_fn=server_fn)
""",
}


def write_app(*edits, api=MESSAGES, folder="app"):
    """An edit is a file's name, a piece of its text and a replacement; or a name and an ending."""
    texts = {"pyproject": PROJECT, "task": TASK, "__init__": "", **api}
    for name, *change in edits:
        assert len(change) == 1 or change[0] in texts[name], change
        texts[name] = texts[name].replace(*change) if len(change) == 2 else texts[name] + change[0]
    (Path(folder) / "reader").mkdir(parents=True)
    Path(folder, "pyproject.toml").write_text(texts.pop("pyproject"))
    for name, text in texts.items():
        Path(folder, "reader", f"{name}.py").write_text(text)
    return Path(folder).absolute()
