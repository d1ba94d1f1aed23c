"""For apps on `NumPyClient`: `python legacy.py ADDRESS` serves, and `ADDRESS N` is client N."""

import sys

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from sklearn.datasets import load_digits

from fbftl_flwr.aggregators import Median
from fbftl_flwr.strategies import LegacyRobustFedAvg

IMAGES, LABELS = load_digits(return_X_y=True)
CLIENTS = 3


class Client(NumPyClient):
    """Fits a linear classifier by ridge regression. Client 0 is broken."""

    def __init__(self, number: int) -> None:
        self.number = number

    def fit(self, parameters: NDArrays, config: dict) -> tuple[NDArrays, int, dict]:
        mine = slice(300 + self.number, None, CLIENTS)
        images, targets = IMAGES[mine], np.eye(10)[LABELS[mine]]
        weights = np.linalg.solve(images.T @ images + 100 * np.eye(64), images.T @ targets)
        return [weights * np.nan if self.number == 0 else weights], len(images), {}


def evaluate(server_round: int, arrays: NDArrays, config: dict) -> None:
    print(f"accuracy: {np.mean((IMAGES[:300] @ arrays[0]).argmax(axis=1) == LABELS[:300]):.3f}")


if __name__ == "__main__":
    address, *number = sys.argv[1:]
    if number:
        client = Client(int(number[0])).to_client()
        start_client(server_address=address, client=client, max_retries=30)
    else:
        strategy = LegacyRobustFedAvg(
            Median(),
            initial_parameters=ndarrays_to_parameters([np.zeros((64, 10))]),
            min_fit_clients=CLIENTS,
            min_available_clients=CLIENTS,
            fraction_evaluate=0.0,
            evaluate_fn=evaluate,
        )
        start_server(server_address=address, config=ServerConfig(num_rounds=2), strategy=strategy)
