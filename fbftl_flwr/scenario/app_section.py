"""The settings that connect `fbftl audit` to a Flower app."""

from pydantic import BaseModel, Field, JsonValue

SERVER_TEST = "server"

# The app's own code decides these, so an audit of it reads none of them.
DECIDED_BY_THE_APP = ("data.", "model.", "pretrain.", "clients.", "evaluation.holdout")
READ_WITH_AN_APP = (
    *("data.public", "data.public_from_test", "data.input_column", "data.label_column"),
    *("model.mean", "model.std", "clients.count", "clients.attackers"),
)
# A rule that has public images may train on them, and cannot borrow the app's training loop.
READ_BY_THE_SERVER = (
    *("clients.epochs", "clients.batch_size", "clients.learning_rate", "clients.momentum"),
)


class AppSettings(BaseModel):
    model: str | None = Field(
        default=None,
        description="For `fbftl audit`: the class or function that gives the app's network, as "
        "`module:name`. Default: found in the app.",
    )
    test: str | None = Field(
        default=None,
        description="The function that gives its test `Dataset` or `DataLoader`, or "
        f"`{SERVER_TEST}` for the one that its ServerApp evaluates on. Default: found in the app.",
    )
    tokenizer: str | None = Field(
        default=None,
        description="The hub id or the folder of a text app's tokeniser. Default: that of the "
        "model that its network was loaded from.",
    )
    config: dict[str, JsonValue] = Field(
        default={}, description="Overrides of the app's own run config, as `app.config.KEY`."
    )
