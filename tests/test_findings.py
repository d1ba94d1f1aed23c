"""The sentences that a report opens with."""

import re
from dataclasses import replace

import pytest
from support.results import made, seeds

from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.report.comparison_tables import (
    accuracy_table,
    matrices,
    matrix_table,
    ranking_table,
)
from fbftl_flwr.report.figures import percent, points
from fbftl_flwr.report.finding import finding
from fbftl_flwr.report.groups import group_runs
from fbftl_flwr.report.ranking import rankings


def said(*runs, unfinished=0):
    return " ".join(finding(group_runs(runs), unfinished))


def test_a_small_effect_is_found_by_pairing():
    assert "poisoning adds 1.6 points (0.8 to 2.4)." in said(made("mean", 116))
    assert "no clear effect of poisoning (-0.2 to 0.6 points)." in said(made("mean", 102))
    assert "lowers it by 9.0 points" in said(*seeds("mean", 10, 10))


def test_a_defence_that_fails_on_one_seed_does_not_look_safe():
    krum = seeds("krum", 100, 100, 940)
    success = group_runs(krum)[0].success()
    assert success.rate == pytest.approx(0.38)
    assert (success.low, success.high) == (wilson(100, 1000).low, wilson(940, 1000).high)
    assert re.search(r"adds 28\.0 points \(-\d.*\), clearly in 1 of 3 runs", said(*krum))
    text = said(*seeds("mean", 950, 950, 950), *krum, *seeds("median", 450, 450, 450))
    assert "poisoning adds 85.0 points (82.8 to 87.2)." in text
    assert "The best defence, median, leaves 45.0%" in text


def test_the_best_defence_is_affordable_and_was_really_attacked():
    runs = [made("mean", 800), made("rlr", 0, 820), made("clip", 10, complete=False)]
    text = said(*runs, made("median", 300, 880))
    assert "median, leaves 30.0% and costs 2.0 points of clean accuracy, keeping 80% of" in text
    assert "Not ranked: clip lacks a full measurement" in text
    assert "No defence clearly" in said(runs[0], made("median", 790))
    runs = [runs[0], made("median", 10), made("median", 600, attack__adaptive=True)]
    assert re.search(r"median, leaves 60\.0%.*who knew it", said(*runs))
    assert re.search(r"rfa, leaves 20\.0%.*no attacker adapted", said(*runs, made("rfa", 200)))


@pytest.mark.parametrize(
    "accuracy", [{"correct": 800}, {"correct": 790}, {"correct": 830, "attacked": 800}]
)
def test_a_defence_that_keeps_none_of_the_gain_is_never_recommended(accuracy):
    runs = [made("mean", 900, 830), made("fltrust", 90, **accuracy)]
    assert "No defence can be recommended. Not ranked: fltrust is no better than" in said(*runs)
    assert "The best defence, median" in said(*runs, made("median", 500, 815))


def test_without_a_clear_gain_points_are_reported_and_standing_still_is_no_defence():
    runs = [made("mean", 900, 802), made("clip", 100, 800), made("median", 300, 797)]
    assert "median, leaves 30.0% and costs 0.5 points of clean accuracy; no" in said(*runs)
    assert [row[-1] for row in accuracy_table(group_runs(runs)).rows] == [
        "-",
        "-0.2 points",
        "-0.5 points",
    ]


def test_the_gain_is_counted_from_the_undefended_pretrained_model():
    robust = made("mean", 200, 850, start=700, defense__pretraining="robust")
    assert "keeping 50% of what federating gains" in said(made("mean", 900), robust)


def test_a_destroyed_model_is_an_attack_on_accuracy_and_no_defence():
    ruined = made("mean", 1000, attacked=100)
    assert (ruined.verdict.kind, ruined.success) == ("accuracy-attack", None)
    assert "accuracy falls from 90.0% to 10.0%. That is a successful attack on acc" in said(ruined)
    assert "The best defence, median" in said(ruined, made("median", 100))
    text = said(made("mean", 900), made("clip", 0, attacked=300))
    assert "clip let an attack destroy the model" in text
    assert "also costs 10.0 points of accuracy" in said(made("mean", 900, attacked=800))


def test_a_partial_sweep_says_what_is_missing():
    text = said(made("mean", 900), unfinished=2)
    assert "No run with a defence has finished. This is partial: 2 of 3 cells" in text
    text = said(made("clip", 900), made("median", 100, 850))
    assert "No undefended run" in text
    assert not re.search(r"best|costs \d", text)
    text = said(*seeds("mean", 900, 900, 900), *seeds("median", 300, 300, 300), made("clip", 110))
    assert re.search("best defence, median.* clip lacks a full measurement", text)
    dba = [made(rule, 500, attack__name="dba") for rule in ("mean", "median")]
    text = said(made("mean", 900), made("median", 300), made("clip", 110), *dba)
    assert re.search("best defence, median, leaves 50.0%.* clip lacks", text)


def test_a_seed_that_measured_nothing_is_left_out_and_counted():
    text = said(*seeds("mean", 900, 900), made("mean", 0, correct=100, seed=2))
    assert re.search(r"sends 90\.0%.* Runs that measured nothing: 1 of 3", text)


def test_a_seed_that_was_run_twice_counts_once():
    first = made("mean", 103)
    assert group_runs([first, replace(first)])[0].effect("success") == first.result.effects.success


def ranked(*runs):
    return ranking_table(next(rankings(group_runs(runs)))).rows


def test_the_ranking_has_the_worst_case_and_the_cost_and_flags_what_makes_things_worse():
    filtered = {"defense__filter": "confidence"}
    runs = [made("mean", 620), made("mean", 700, **filtered), made("krum", 100, 880)]
    runs += [made("mean", 500, attack__name="dba"), made("krum", 300, 880, attack__name="dba")]
    runs += [made("mean", 200, attack__name="dba", **filtered)]
    krum, confidence, plain = ranked(*runs)
    assert krum[:5] == ["1", "krum", "30.0% (27.2-32.9)", "dba", "2.0"]
    worse = "raises the success of fb-ftl from 62.0% to 70.0%"
    assert confidence[5].startswith(f"Worse than none: it {worse}")
    assert f"Worse than no defence: confidence {worse}" in said(*runs)
    assert plain[1:4] == ["no defence", "62.0% (59.0-65.0)", "fb-ftl"]
    assert "orse" not in krum[5] + said(made("mean", 620), made("krum", 622))


def test_neither_a_failed_attack_nor_learning_nothing_is_best_in_bold():
    runs = [made("mean", 900), made("clip", 0, complete=False), made("fltrust", 10, 800)]
    runs += seeds("median", 300, 340)
    table = matrix_table(next(matrices(group_runs(runs))))
    assert [row for row in table.rows if row[1].best] == [["median", "32.0 ± 2.8"]]


def test_a_rate_on_a_tie_is_rounded_one_way_whatever_sums_led_to_it():
    for hits in range(2001):
        rate = hits / 2000
        assert percent(1 - (1 - rate)) == percent((rate + 0.3) - 0.3) == f"{rate:.1%}"
        assert points(0.5 - (0.5 + rate)) == f"{rate:.1%}".replace("%", " points")


def test_labels_replace_the_settings_that_they_stand_for_and_no_others():
    def labelled(run, **labels):
        keys = {"attack": ["attack.name", "attack.blend"], "rule": ["defense.aggregator"]}
        return replace(run, labels=labels, labelled=keys)

    runs = [
        labelled(made(rule, 500, attack__name="blended", **more), attack=name, rule=rule.title())
        for rule in ("mean", "krum")
        for name, more in (("Faint", {"attack__blend": 0.1}), ("Strong", {"rounds": 3}))
    ]
    assert [(group.attack, group.defence_name) for group in group_runs(runs)] == [
        (attack, rule)
        for rule in ("Mean", "Krum")
        for attack in ("Faint, rounds=10", "Strong, rounds=3")
    ]
    twice = [labelled(made("mean", 500, attack__name=n), attack="A") for n in ("dba", "cross")]
    assert [group.attack for group in group_runs(twice)] == ["A (dba)", "A (cross)"]
