"""Those of Flower's own strategies that do something other than average weights."""

from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower

OWN_RULE = (
    flower.Bulyan,
    flower.FedMedian,
    flower.FedTrimmedAvg,
    flower.MultiKrum,
    flower.QFedAvg,
    legacy.Bulyan,
    legacy.FedMedian,
    legacy.FedTrimmedAvg,
    legacy.Krum,
    legacy.QFedAvg,
)
NOT_WEIGHTS = (
    flower.FedXgbBagging,
    flower.FedXgbCyclic,
    legacy.FedAvgAndroid,
    legacy.FedXgbBagging,
    legacy.FedXgbCyclic,
    legacy.FedXgbNnAvg,
)
