"""One process's clients, built from that process's own configuration."""

import logging
import threading
from functools import cached_property

from flwr.app import ConfigRecord, Message, RecordDict

from fbftl_flwr.assembly.agreement import Greeting, attack_settings, shared_settings
from fbftl_flwr.assembly.data import FederationData, federation_data, load_source
from fbftl_flwr.assembly.methods import build_backdoor, build_filter, build_tampering, own_filter
from fbftl_flwr.assembly.model import build_learner, restore_model
from fbftl_flwr.assembly.parcel import Briefing
from fbftl_flwr.assembly.screening import Screening
from fbftl_flwr.clients import BenignClient, FilteringClient, MaliciousClient
from fbftl_flwr.clients.base import Client
from fbftl_flwr.compute import pick_device
from fbftl_flwr.data.dataset import Dataset
from fbftl_flwr.errors import InputError
from fbftl_flwr.samples import Samples
from fbftl_flwr.scenario.methods import DATA_SETS
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.result import Role
from fbftl_flwr.training.learner import Learner
from fbftl_flwr.wire import protocol
from fbftl_flwr.wire.parcels import Received, Shelf, ask_for_parcel

log = logging.getLogger(__name__)


class Site:
    """In a simulation one site plays whichever partition a message names. A deployed site has a
    fixed partition, and no message can change its data, role or code.

    Everything kept here can be rebuilt, so a fresh process for each message gives the same result.
    """

    def __init__(
        self,
        scenario: Scenario,
        *,
        simulated: bool = False,
        partition: int | None = None,
        role: Role | None = None,
        data: FederationData | None = None,
    ) -> None:
        """`data` is given to a site that will play every partition."""
        if role == "attacker" and scenario.attack.name == "none":
            raise InputError("attack.name: an attacker needs an attack")
        self.scenario, self.simulated = scenario, simulated
        self.partition, self.role = partition, role
        self._data = data
        self._pooled = None if data is None else data.private
        self._shelf = Shelf()
        self._lock = threading.Lock()
        self._course: tuple[Received, Briefing, Learner, Screening] | None = None
        self._clients: dict[int, Client] = {}

    @cached_property
    def source(self) -> Dataset:
        return load_source(self.scenario)

    def check(self) -> None:
        """Raise now what would otherwise cost the federation a round."""
        pick_device(self.scenario.device)
        own_filter(self.scenario)
        log.info("Read %d images from %s", len(self.source.labels), self.scenario.data.source)

    def greet(self, message: Message) -> Message:
        greeting = Greeting(partition=self.partition)
        if self.partition is not None:
            own_data = message.content.config_records[protocol.CONFIG]["data"] != self.source.digest
            greeting.role, greeting.own_data = self._role(self.partition), own_data
            greeting.settings = shared_settings(self.scenario, own_data=own_data)
            greeting.attack = attack_settings(self.scenario) if greeting.role == "attacker" else {}
            if own_data and self.scenario.data.source in DATA_SETS:
                greeting.problem = (
                    f"its data.source, {self.scenario.data.source}, is not the server's data; give "
                    "it the server's data.source and data.size, or the path of its own data"
                )
        report = ConfigRecord({"greeting": greeting.model_dump_json()})
        return Message(RecordDict({protocol.REPORT: report}), reply_to=message)

    def train(self, message: Message) -> Message:
        client = self._client(message)
        return ask_for_parcel(message) if client is None else client.train(message)

    def adapt(self, message: Message) -> Message:
        if (client := self._client(message)) is None:
            return ask_for_parcel(message)
        client = client.client if isinstance(client, FilteringClient) else client
        if not isinstance(client, MaliciousClient):
            raise ValueError("this client is not an attacker")
        return client.adapt(message)

    def _role(self, partition: int) -> Role:
        return self.role or ("attacker" if partition < self.scenario.attackers else "honest")

    def _client(self, message: Message) -> Client | None:
        if (parcel := self._shelf.open(message)) is None:
            return None
        partition = self.partition
        if self.simulated:
            partition = int(str(message.content.config_records[protocol.SEAT]["partition"]))
        assert partition is not None
        with self._lock:
            if self._course is None or self._course[0] is not parcel:
                briefing = Briefing.from_parcel(parcel.arrays)
                shape, classes = briefing.public.shape, len(briefing.classes)
                model = restore_model(self.scenario, shape, classes, parcel.arrays)
                learner = build_learner(self.scenario, model, briefing.public)
                if self._pooled is not None:
                    learner.reference.pool(self._pooled)
                screening = Screening.from_arrays(
                    briefing.screening, shape[0], learner.reference.device
                )
                self._course = (parcel, briefing, learner, screening)
                self._clients = {}
            if partition not in self._clients:
                self._clients[partition] = self._build(partition, *self._course[1:])
            return self._clients[partition]

    def _build(
        self, partition: int, briefing: Briefing, learner: Learner, screening: Screening
    ) -> Client:
        scenario, samples = self.scenario, self._samples(partition, briefing)
        client = BenignClient(samples, learner, partition=partition, seed=scenario.seed)
        attacks = self._role(partition) == "attacker"
        if attacks and (backdoor := build_backdoor(scenario, briefing.classes, screening.detector)):
            client = MaliciousClient(
                *(samples, learner, backdoor),
                partition=partition,
                seed=scenario.seed,
                attackers=scenario.attackers,
                rounds=scenario.attack_rounds,
                tampering=build_tampering(scenario),
                owns_client=scenario.attack.owns == "client",
            )
        sample_filter = build_filter(scenario, screening)
        return client if sample_filter is None else FilteringClient(client, sample_filter)

    def _samples(self, partition: int, briefing: Briefing) -> Samples:
        """A partition if this site holds the server's data set, and otherwise all that it holds."""
        if self._data is None and self.source.digest == briefing.source_digest:
            self._data = federation_data(self.scenario, self.source)
        if self._data is not None:
            return self._data.client(partition)
        if self.simulated:
            raise InputError("data.source: it has changed since the server read it")
        channels, _, side = briefing.public.shape
        own = self.source
        if own.images.shape[-1] != side:
            own = load_source(self.scenario, size=side)
        own = own.conformed(briefing.classes, channels, "data.source")
        return own.training_part(self.scenario.seed)[: self.scenario.data.limit]
