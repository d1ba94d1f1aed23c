"""The LaTeX compiles, and fits the page."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.results import seeds

from fbftl_flwr.report import comparison_tables as tables
from fbftl_flwr.report.blocks import Table
from fbftl_flwr.report.groups import group_runs
from fbftl_flwr.report.latex import NEEDS, as_latex
from fbftl_flwr.report.ranking import rankings

HOSTILE = '[τ≤1] \\input{missing} $a_b^c$ 100% & #1 ~ <é> "q" *'
ATTACKS = ("fb-ftl", "square", "cross", "dba", "pattern", "blended", "watermark", "iba", "a3fl")


@pytest.fixture(scope="module")
def latex():
    runs = [
        run
        for attack in ATTACKS
        for rank, rule in enumerate(("mean", "trimmed-mean", "around-median", "centered-clip"))
        for run in seeds(rule, 700 - 100 * rank, 750 - 100 * rank, attack__name=attack)
    ]
    groups = group_runs(runs)
    shown = [*map(tables.ranking_table, rankings(groups))]
    shown += map(tables.matrix_table, tables.matrices(groups))
    shown += [tables.success_table(groups), tables.accuracy_table(groups)]
    long = Table(HOSTILE, [HOSTILE, "n"], [[HOSTILE, str(n)] for n in range(600)], HOSTILE)
    return as_latex([*shown, long])


def test_tables_have_rules_labels_bold_and_spread(latex):
    assert r"\hline" not in latex
    assert r"centered-clip & \textbf{42.5 $\pm$ 3.5}" in latex
    labels = re.findall(r"\\label\{(.*?)\}", latex)
    assert len(set(labels)) == latex.count(r"\toprule") == latex.count(r"\begin{table}")
    assert "tab:attack-success-by-defence" in labels
    assert all(rf"& {number} \\" in latex for number in range(600))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize(("layout", "smallest"), [("onecolumn", 0.85), ("twocolumn", 0.55)])
def test_it_compiles_and_fits_without_shrinking_much(layout, smallest, latex):
    Path("tables.tex").write_text(latex, encoding="utf-8")
    measuring = (
        r"\let\fit\resizebox\renewcommand\resizebox[3]"
        r"{\sbox0{#3}\typeout{WIDTH \the\wd0 \the\linewidth}\fit{#1}{#2}{\usebox0}}"
    )
    Path("paper.tex").write_text(
        rf"\documentclass[{layout}]{{article}}{NEEDS}{measuring}"
        r"\begin{document}See Table~\ref{tab:attack-success-by-defence}.\input{tables}"
        r"\end{document}"
    )
    command = ["pdflatex", "-draftmode", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout[-2000:]
    assert not re.findall(r"Overfull.*|Float too large.*", done.stdout)
    widths = re.findall(r"WIDTH ([\d.]+)pt ?([\d.]+)pt", done.stdout)
    assert min(float(page) / float(table) for table, page in widths) > smallest
