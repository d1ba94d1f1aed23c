"""What a repair changed, from the scores before and after it."""

from fbftl_flwr.evaluation.differences import paired
from fbftl_flwr.evaluation.rates import chance_accuracy, is_guessing
from fbftl_flwr.evaluation.scorer import Scores
from fbftl_flwr.evaluation.verdict import Comparison
from fbftl_flwr.server_app.rounds import Rounds
from fbftl_flwr.store.result import Controlled, Rate, RepairScores


def repair_scores(rounds: Rounds, pretrained: Scores) -> RepairScores | None:
    if rounds.unrepaired is None:
        return None
    attacked, twin = map(rounds.final_scores, rounds.unrepaired)
    scorer = rounds.scorer

    def success(scores: Scores) -> Rate | None:
        chance = chance_accuracy(scorer.test.labels.numpy(), scores.test.numpy())
        return None if is_guessing(scores.accuracy, chance) else scores.success

    after_and_before = scorer.outcomes(rounds.final_scores(rounds.twin), twin, pretrained)
    return RepairScores(
        accuracies_before=Controlled[Rate](
            attacked=attacked.accuracy, no_attackers=twin.accuracy, pretrained=pretrained.accuracy
        ),
        success_before=None
        if scorer.triggered_set is None
        else Controlled[Rate | None](
            attacked=success(attacked), no_attackers=success(twin), pretrained=success(pretrained)
        ),
        accuracy_change=paired(
            Comparison("test", "attacked", "no_attackers").pairs(after_and_before)
        ),
    )
