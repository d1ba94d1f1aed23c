"""As many rounds and clients as the default audit, which send a head's worth of zeros back."""

import os
from importlib import import_module

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

CLIENTS = ROUNDS = 10

if library := os.environ.get("EMPTY_IMPORT"):
    import_module(library)

server = ServerApp()
client = ClientApp()


@client.train()
def train(message, context):
    reply = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(reply), reply_to=message)


@server.main()
def main(grid, context):
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
    strategy.start(grid, ArrayRecord([np.zeros(2**17, np.float32)]), ROUNDS)
    print("Every round is done")
