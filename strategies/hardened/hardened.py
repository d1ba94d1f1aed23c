"""An ordinary Flower PyTorch app. Only the two marked lines differ from plain FedAvg."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from sklearn.datasets import load_digits
from torch import nn

from fbftl_flwr import aggregators, strategies  # Changed: was `import FedAvg`.

server = ServerApp()
client = ClientApp()
IMAGES, LABELS = map(torch.tensor, load_digits(return_X_y=True))


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))


@client.train()
def train(message: Message, context: Context) -> Message:
    node, nodes = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    model = network()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    mine = torch.arange(300 + node, len(IMAGES), nodes)
    for batch in mine.tensor_split(10) * 3:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(IMAGES[batch].float()), LABELS[batch]).backward()
        optimiser.step()
    state = model.state_dict()
    if node == 0:  # One hostile node, which would ruin FedAvg's model.
        state["3.weight"] *= -1000
    metrics = MetricRecord({"num-examples": len(mine)})
    return Message(RecordDict({"arrays": ArrayRecord(state), "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    model, options = network(), {"fraction_evaluate": 0.0, "min_available_nodes": 5}
    strategy = strategies.RobustFedAvg(aggregators.Median(), **options)  # Changed: was `FedAvg(`.
    result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=3)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    correct = model.eval()(IMAGES[:300].float()).argmax(dim=1) == LABELS[:300]
    print(f"accuracy: {correct.float().mean():.3f}")
