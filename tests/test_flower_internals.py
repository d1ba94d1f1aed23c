"""What happens on a Flower that has moved the parts that we use."""

import ast

import pytest
from flwr.app import Message, Metadata, RecordDict
from support.processes import ROOT

from fbftl_flwr import RunError
from fbftl_flwr.wire import flower_internals

PUBLIC = {
    *("flwr.app", "flwr.clientapp", "flwr.common", "flwr.serverapp", "flwr.serverapp.strategy"),
    *("flwr.server", "flwr.server.client_manager", "flwr.server.client_proxy"),
    *("flwr.server.strategy", "flwr.server.workflow"),
}


def test_only_flowers_public_modules_are_imported():
    imported = set()
    for path in (ROOT / "fbftl_flwr").rglob("*.py"):
        if "flwr." in (source := path.read_text()).replace("fbftl_flwr.", ""):
            for node in ast.walk(ast.parse(source)):
                imported |= {node.module} if isinstance(node, ast.ImportFrom) else set()
                imported |= {node.name} if isinstance(node, ast.alias) else set()
    assert "flwr.app" in imported
    assert {name for name in imported if name.startswith("flwr.")} <= PUBLIC


def test_a_moved_part_is_named_and_stops_only_what_needs_it(monkeypatch):
    flower_internals.name_this_process()
    flower_internals._find.cache_clear()
    monkeypatch.delattr("flwr.common.serde.message_to_proto")
    message = Message(RecordDict(), 1, "train")
    with pytest.raises(RunError, match=r"has changed flwr\.common\.serde\.message_to_proto.* pip"):
        flower_internals.message_to_bytes(message)
    assert flower_internals.empty_run().run_id == 1
    monkeypatch.setattr(Metadata, "message_id", "kept elsewhere")
    with pytest.raises(RunError, match="where a message keeps its id"):
        flower_internals.set_message_id(message, "ours")
