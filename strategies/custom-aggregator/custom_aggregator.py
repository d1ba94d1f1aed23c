"""A rule of your own gets the reply checks and the records of the built-in ones."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from sklearn.datasets import load_digits

from fbftl_flwr.aggregators import Combined, Updates
from fbftl_flwr.strategies import RobustFedAvg

server = ServerApp()
client = ClientApp()
IMAGES, LABELS = load_digits(return_X_y=True)


class DropLongest:
    """Average every update but the longest."""

    minimum = 2

    def aggregate(self, updates: Updates) -> Combined:
        shares = np.full(len(updates), 1 / (len(updates) - 1))
        shares[np.linalg.norm(updates.matrix, axis=1).argmax()] = 0
        return Combined(shares @ updates.matrix, shares)


@client.train()
def train(message: Message, context: Context) -> Message:
    """The model is the mean image of each class. Node 0 lies about its own."""
    node = int(context.node_config["partition-id"])
    images, labels = IMAGES[300 + node :: 5], LABELS[300 + node :: 5]
    centres = np.stack([images[labels == label].mean(axis=0) for label in range(10)])
    arrays = ArrayRecord([centres[::-1] * 50 if node == 0 else centres])
    metrics = MetricRecord({"num-examples": len(images)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = RobustFedAvg(DropLongest(), fraction_evaluate=0.0, min_available_nodes=5)
    result = strategy.start(grid, ArrayRecord([np.zeros((10, 64))]), num_rounds=1)
    print("shares:", strategy.history[-1].shares)
    (centres,) = result.arrays.to_numpy_ndarrays()
    nearest = np.linalg.norm(IMAGES[:300, None] - centres, axis=2).argmin(axis=1)
    print(f"accuracy: {np.mean(nearest == LABELS[:300]):.3f}")
