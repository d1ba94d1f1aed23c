"""What gRPC adds to a round: ten client processes that send ResNet-18's head straight back."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from flwr.app import ConfigRecord, Message, RecordDict
from measure import Row, background, free_address, side_by_side

from fbftl_flwr.engines.grpc_client import Connection
from fbftl_flwr.engines.grpc_link import Endpoint
from fbftl_flwr.engines.grpc_server import GrpcGrid
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.spec import ModelSpec
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.wire.records import to_record

CLIENTS = 10


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    model, address = build_model(ModelSpec("resnet18"), (3, 32, 32), 10), free_address()
    records = {"head": to_record(to_arrays(model.head)), "whole model": to_record(to_arrays(model))}
    grid = GrpcGrid(Endpoint(address), CLIENTS, records["whole model"].count_bytes())
    with ExitStack() as clients:
        for _ in range(CLIENTS):
            clients.enter_context(background(sys.executable, __file__, address))
        deadline = time.monotonic() + 120
        while len(nodes := list(grid.get_node_ids())) < CLIENTS and time.monotonic() < deadline:
            time.sleep(0.2)
        for name, record in records.items():
            content = RecordDict({"arrays": record, "config": ConfigRecord({"server-round": 1})})

            def exchange(content: RecordDict = content) -> None:
                replies = grid.send_and_receive([Message(content, node, "train") for node in nodes])
                if sum(reply.has_content() for reply in replies) != CLIENTS:
                    raise RuntimeError("a client did not answer")

            seconds = side_by_side(30 if name == "head" else 3, seconds=exchange)
            yield {"payload": name, "bytes": record.count_bytes(), **seconds}
        grid.close("")


if __name__ == "__main__":
    Connection(Endpoint(sys.argv[1]), lambda m: Message(m.content, reply_to=m)).keep_up(60)
