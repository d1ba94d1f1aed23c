"""The page's style sheet, for a light or dark screen, a phone and paper."""

from fbftl_flwr.report.charts.chart import COLOURS

LIGHT = "".join(f"--{name}: {colour}; " for name, colour in COLOURS.items())
STYLE = (
    f":root {{ color-scheme: light; --paper: #fff; --shade: #f3f5f8; {LIGHT}}}"
    """
@media screen and (prefers-color-scheme: dark) { :root { color-scheme: dark; --ink: #e7eaf0;
  --soft: #a3abba; --rule: #363c48; --paper: #15181e; --shade: #20252e; --attacked: #fb8b4c;
  --no_attackers: #62aef0; --pretrained: #98a0b0; } }
* { box-sizing: border-box; }
body { font: 1rem/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 66rem; margin: 0 auto; padding: 1.5rem 1rem 3rem; overflow-wrap: anywhere; }
h1 { font-size: .9rem; color: var(--soft); letter-spacing: .04em; margin: 0; font-weight: 600; }
h2, summary { font-size: 1.1rem; font-weight: 700; margin: 1.6rem 0 .4rem; }
summary { cursor: pointer; font-size: 1rem; margin-top: .8rem; }
a { color: var(--no_attackers); }
nav { font-size: .875rem; display: flex; flex-wrap: wrap; gap: .2rem 1rem; margin: .3rem 0; }
.finding { font-size: 1.25rem; line-height: 1.4; margin: .8rem 0 1rem; }
.note { color: var(--soft); font-size: .875rem; margin: .3rem 0; }
.problem { border-left: 4px solid var(--attacked); padding: .2rem .7rem; margin: .4rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .9rem; }
table + table { margin-top: 1rem; }
th, td { text-align: left; vertical-align: top; padding: .3rem .9rem .3rem 0;
  border-bottom: 1px solid var(--rule); }
th { color: var(--soft); font-weight: 600; vertical-align: bottom; }
.plain { overflow-wrap: normal; } .span { white-space: nowrap; }
.charts { display: flex; flex-wrap: wrap; gap: 0 2rem; }
figure { margin: 0; flex: 0 1 calc(var(--scale) * 27rem); min-width: 0; break-inside: avoid; }
.scroll { overflow-x: auto; }
.chart { min-width: calc(var(--scale) * 17rem); }
.chart svg { display: block; width: 100%; height: auto; }
#tooltip { position: fixed; pointer-events: none; white-space: pre-line; font-size: .85rem;
  background: var(--ink); color: var(--paper); padding: .3rem .6rem; border-radius: 4px;
  width: max-content; max-width: 90vw; }
#cursor { position: fixed; pointer-events: none; outline: 1px solid var(--soft); }
img { max-width: 100%; }
pre { background: var(--shade); padding: .6rem .8rem; white-space: pre-wrap; font-size: .85rem; }
dl { columns: 17rem; font-size: .85rem; margin: 1.2rem 0; } dl div { break-inside: avoid; }
dt, dd { display: inline; margin: 0; } dt { color: var(--soft); }
@media screen and (max-width: 48rem) {
  .finding { font-size: 1.1rem; }
  .wide, .wide tbody, .wide tr { display: block; } .wide thead { display: none; }
  .wide tr { padding: .5rem 0; border-bottom: 1px solid var(--rule); }
  .wide td { display: flex; gap: .8rem; border: 0; padding: 0; overflow-wrap: anywhere; }
  .wide td::before { content: attr(data-column); flex: 0 0 38%; color: var(--soft); }
  .wide td:has(div:empty) { display: none; } .wide .key { font-weight: 600; }
}
@media print {
  html { font-size: 11.5px; } body { padding: 0; max-width: none; }
  h2, summary { break-after: avoid; } tr, pre, img { break-inside: avoid; }
  .scroll { overflow: visible; } .chart { min-width: 0; } #tooltip, #cursor { display: none; }
}
"""
)
