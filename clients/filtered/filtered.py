"""RG-FedAvg's filter is one line in a client that has its own data set and model."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fbftl_flwr.defenses import ConfidenceFilter
from fbftl_flwr.strategies import RobustFedAvg

server = ServerApp()
client = ClientApp()


def digits(rows: slice) -> TensorDataset:
    images, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(images[rows] / 8).float(), torch.tensor(labels[rows]))


def learn(model: torch.nn.Module, data: Dataset, epochs: int) -> ArrayRecord:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(epochs):
        for images, labels in DataLoader(data, batch_size=32):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
    return ArrayRecord(model.state_dict())


def restored(arrays: ArrayRecord) -> torch.nn.Module:
    model = torch.nn.Linear(64, 10)
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


@client.train()
def train(message: Message, context: Context) -> Message:
    data = digits(slice(900 + int(context.node_config["partition-id"]), None, 5))
    data.tensors[1][data.tensors[1] < 5] = 9  # Someone has tampered with half of the labels.
    arrays = message.content.array_records["arrays"]
    # Judge by the first model received, which no client's data has touched.
    reference = restored(context.state.array_records.setdefault("pretrained", arrays))
    kept = ConfidenceFilter(threshold=0.6).subset(data, reference)
    metrics = MetricRecord({"num-examples": len(kept), "dropped": len(data) - len(kept)})
    content = {"arrays": learn(restored(arrays), kept, epochs=1), "metrics": metrics}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    pretrained = learn(torch.nn.Linear(64, 10), digits(slice(300, 900)), epochs=30)
    strategy = RobustFedAvg(fraction_evaluate=0.0, min_available_nodes=5)
    model = restored(strategy.start(grid, pretrained, num_rounds=2).arrays)
    images, labels = digits(slice(300)).tensors
    print(f"accuracy: {(model(images).argmax(dim=1) == labels).float().mean():.3f}")
