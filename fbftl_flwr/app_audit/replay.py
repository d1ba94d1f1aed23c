"""The app's two recorded runs as a federation and its twin, to be scored like our own."""

from fbftl_flwr.app_audit.app_model import AppModel
from fbftl_flwr.app_audit.app_round import AppRound
from fbftl_flwr.app_audit.recording import Recording
from fbftl_flwr.disk.files import text_to_array
from fbftl_flwr.disk.hashing import Arrays, prefixed
from fbftl_flwr.server_app.federation import Federation
from fbftl_flwr.server_app.roster import Roster
from fbftl_flwr.server_app.rounds import Rounds
from fbftl_flwr.server_app.shared_patch import SharedPatch
from fbftl_flwr.store.result import BranchRound
from fbftl_flwr.wire.combine import RoundRecord
from fbftl_flwr.wire.protocol import PATCH


class Replay(Federation):
    def __init__(
        self, roster: Roster, model: AppModel, twin: Recording, attacked: Recording
    ) -> None:
        self.roster, self.model, self.twin, self.attacked = roster, model, twin, attacked
        self.first_state = prefixed("model", model.arrays(twin.initial))

    def play(self, number: int, state: Arrays, *, behave: bool, prepare: object = None) -> Arrays:
        rounds = (self.twin if behave else self.attacked).rounds
        played = rounds[min(number, len(rounds)) - 1]
        if number > len(rounds):
            played = AppRound(RoundRecord(number, [], note="the app had stopped"), played.file)
        if isinstance(prepare, SharedPatch) and played.trigger is not None:
            prepare.adopt({PATCH: played.trigger.numpy()})
        arrays = prefixed("model", self.model.arrays(played.state))
        return arrays | {"account": text_to_array(played.account())}


class ReplayedRounds(Rounds):
    """A round's time is the app's, and not that of reading it back."""

    def _score(self, number: int, state: Arrays, seconds: float) -> BranchRound:
        replay = self.federation
        assert isinstance(replay, Replay)
        rounds = (replay.twin if state is self.twin else replay.attacked).rounds
        return super()._score(number, state, sum(r.seconds for r in rounds[number - 1 : number]))
