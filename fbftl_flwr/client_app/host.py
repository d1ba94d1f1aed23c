"""One process's clients, built from that process's own configuration."""

import logging
import threading
from dataclasses import dataclass
from functools import cached_property

from flwr.app import ConfigRecord, Message, RecordDict

from fbftl_flwr.assembly.agreement import Greeting, attack_settings, shared_settings
from fbftl_flwr.assembly.client_setup import ClientSetup
from fbftl_flwr.assembly.data import FederationData, federation_data, load_source, small_sample
from fbftl_flwr.assembly.learned import LearnedDefences
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.assembly.model import build_learner, restore_model
from fbftl_flwr.assembly.outline import DataOutline
from fbftl_flwr.attacks import Backdoor
from fbftl_flwr.client_app.own_data import OwnData, attacks_with_own_images, unsent_sample
from fbftl_flwr.clients import BenignClient, FilteringClient, MaliciousClient
from fbftl_flwr.clients.base import Client
from fbftl_flwr.clients.statistics import StatisticsClient, innermost
from fbftl_flwr.data.dataset import Dataset
from fbftl_flwr.defenses import SampleFilter
from fbftl_flwr.methods.stages import FILTER
from fbftl_flwr.runtime.compute import pick_device
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.choices import DATA_SETS
from fbftl_flwr.scenario.heads import is_closed_form
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.result import Role
from fbftl_flwr.training.learner import Learner
from fbftl_flwr.wire import protocol
from fbftl_flwr.wire.bundles import BundleCache, ReceivedBundle, ask_for_bundle
from fbftl_flwr.wire.records import from_record

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Setup:
    """What a host builds from the server's bundle."""

    bundle: ReceivedBundle
    outline: DataOutline
    data: FederationData | OwnData
    learner: Learner
    learned: LearnedDefences
    sample_filter: SampleFilter | None


class ClientHost:
    """In a simulation one host plays whichever partition a message names. A deployed host has a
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
        """`data` is given to a host that will play every partition."""
        if role == "attacker" and not scenario.has_attack:
            raise InputError("attack.name: an attacker needs an attack")
        self.scenario, self.simulated = scenario, simulated
        self.partition, self.role = partition, role
        self._data, self._methods = data, Methods(scenario)
        self._pooled = None if data is None else data.private
        self._bundles = BundleCache()
        self._lock = threading.Lock()
        self._setup: _Setup | None = None
        self._clients: dict[int, Client] = {}

    @cached_property
    def source(self) -> Dataset:
        return load_source(self.scenario)

    def check(self) -> None:
        """Raise now what would otherwise cost the federation a round."""
        pick_device(self.scenario.device)
        self._methods.of(FILTER)
        samples = self.source.samples
        log.info(
            "Read %d %s from %s", len(samples), samples.modality.name, self.scenario.data.source
        )
        for warning in self.source.warnings:
            log.warning("%s", warning)

    def greet(self, message: Message) -> Message:
        greeting = Greeting(partition=self.partition)
        if self.partition is not None:
            record = message.content.array_records[protocol.OUTLINE]
            greeting = self._greeting(self.partition, DataOutline.from_arrays(from_record(record)))
        report = ConfigRecord({"greeting": greeting.model_dump_json()})
        return Message(RecordDict({protocol.REPORT: report}), reply_to=message)

    def train(self, message: Message) -> Message:
        client = self._client(message)
        return ask_for_bundle(message) if client is None else client.train(message)

    def adapt(self, message: Message) -> Message:
        if (client := self._client(message)) is None:
            return ask_for_bundle(message)
        client = innermost(client)
        if not isinstance(client, MaliciousClient):
            raise ValueError("this client is not an attacker")
        return client.adapt(message)

    def _greeting(self, partition: int, outline: DataOutline) -> Greeting:
        scenario, role = self.scenario, self._role(partition)
        own_data = self.source.digest != outline.source_digest
        greeting = Greeting(
            partition=partition,
            role=role,
            own_data=own_data,
            settings=shared_settings(scenario, own_data=own_data),
            attack=attack_settings(scenario) if role == "attacker" else {},
        )
        if own_data and scenario.data.source in DATA_SETS:
            greeting.problem = (
                f"its data.source, {scenario.data.source}, is not the server's data; give "
                "it the server's data.source and data.size, or the path of its own data"
            )
        elif isinstance(data := self._held(outline), OwnData):
            greeting.test_copies = data.test_copies
            greeting.problem = data.problem(scenario, outline, attacks=role == "attacker")
        else:
            greeting.split_digest = data.split_digest
        return greeting

    def _held(self, outline: DataOutline) -> FederationData | OwnData:
        if self._data is None and (self.simulated or self.source.digest == outline.source_digest):
            self._data = federation_data(self.scenario, self.source)
        return self._data or OwnData.of(self.scenario, self.source, outline)

    def _role(self, partition: int) -> Role:
        return self.role or ("attacker" if partition < self.scenario.attackers else "honest")

    def _client(self, message: Message) -> Client | None:
        if (bundle := self._bundles.open(message)) is None:
            return None
        partition = self.partition
        if self.simulated:
            partition = int(str(message.content.config_records[protocol.PARTITION]["partition"]))
        assert partition is not None
        with self._lock:
            if self._setup is None or self._setup.bundle is not bundle:
                self._setup, self._clients = self._set_up(bundle), {}
            if partition not in self._clients:
                client = self._build(partition, self._setup)
                sums_up = is_closed_form(self.scenario)
                self._clients[partition] = StatisticsClient(client) if sums_up else client
            return self._clients[partition]

    def _set_up(self, bundle: ReceivedBundle) -> _Setup:
        sent = ClientSetup.from_bundle(bundle.arrays)
        outline, data = sent.outline, self._held(sent.outline)
        if isinstance(data, OwnData):
            public = unsent_sample(outline) if sent.public is None else sent.public
        elif data.split_digest == outline.split_digest:
            public = data.shared()
        else:
            raise InputError("data.source: it or data.public has changed since the server read it")
        model = restore_model(self.scenario, outline.shape, len(outline.classes), bundle.arrays)
        learner = build_learner(self.scenario, model, public)
        if isinstance(data, OwnData):
            learner.public_covariance = sent.covariance
        if self._pooled is not None:
            learner.reference.pool(self._pooled)
        learned = LearnedDefences(self._methods, sent.learned)
        sample_filter = learned.sample_filter(learner.reference)
        return _Setup(bundle, outline, data, learner, learned, sample_filter)

    def _build(self, partition: int, setup: _Setup) -> Client:
        scenario, data = self.scenario, setup.data
        samples = data.samples if isinstance(data, OwnData) else data.client(partition)
        client = BenignClient(samples, setup.learner, partition=partition, seed=scenario.seed)
        attacks, classes = self._role(partition) == "attacker", setup.outline.classes
        if attacks and (poisoning := self._methods.poisoning(classes)):
            if isinstance(poisoning, Backdoor):
                poisoning = setup.learned.for_poisoning(poisoning, setup.learner.reference)
            client = MaliciousClient(
                *(samples, self._attackers_learner(setup), poisoning),
                partition=partition,
                seed=scenario.seed,
                attackers=scenario.attackers,
                rounds=scenario.attack_rounds,
                tampering=self._methods.tampering,
                owns_client=scenario.attack.owns == "client",
            )
        if setup.sample_filter is None:
            return client
        filtering = FilteringClient(client, setup.sample_filter)
        filtering.learner = setup.learner  # A filter must not take an attacker's images as public.
        return filtering

    def _attackers_learner(self, setup: _Setup) -> Learner:
        data, outline = setup.data, setup.outline
        if not (isinstance(data, OwnData) and attacks_with_own_images(self.scenario, outline)):
            return setup.learner
        own = small_sample(data.samples, len(outline.classes))
        learner = build_learner(self.scenario, setup.learner.reference.model, own)
        learner.public_covariance = setup.learner.public_covariance
        return learner
