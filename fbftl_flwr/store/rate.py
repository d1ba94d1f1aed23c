"""The base of all that a result stores, and a rate."""

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)


class Rate(Stored):
    """A share of n, with its 95% Wilson interval."""

    rate: float
    n: int
    low: float
    high: float
