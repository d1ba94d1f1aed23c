"""The report's page. It lives in a module because Flower's bundles leave HTML files out."""

STYLE = """
:root { color-scheme: light dark; --ink: #1b1f27; --soft: #586070; --rule: #dde1e8; --paper: #fff;
  --attacked: #c2410c; --no_attackers: #1d6fb8; --pretrained: #7a8291; }
@media (prefers-color-scheme: dark) { :root { --ink: #e7eaf0; --soft: #a3abba; --rule: #363c48;
  --paper: #15181e; --attacked: #fb8b4c; --no_attackers: #62aef0; } }
* { box-sizing: border-box; }
body { font: 16px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 62rem; margin: 0 auto; padding: 1.5rem 1rem 3rem; overflow-wrap: anywhere; }
h1 { font-size: .9rem; color: var(--soft); letter-spacing: .04em; margin: 0; font-weight: 600; }
h2 { font-size: 1.1rem; margin: 1.8rem 0 .4rem; }
.finding { font-size: 1.3rem; line-height: 1.4; margin: .5rem 0 1rem; }
.note { color: var(--soft); font-size: .875rem; margin: .3rem 0; }
.problem { border-left: 4px solid var(--attacked); padding: .2rem .7rem; margin: .4rem 0; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .92rem;
  overflow-wrap: normal; }
th, td { text-align: left; padding: .3rem 1.1rem .3rem 0; border-bottom: 1px solid var(--rule); }
@media (min-width: 30rem) { td + td { white-space: nowrap; } }
thead th { color: var(--soft); font-weight: 600; }
.pair { display: grid; gap: 0 2rem; grid-template-columns: repeat(auto-fit, minmax(17rem, 1fr)); }
.chart { width: 100%; max-width: 34rem; font-size: 11px; }
.chart text { fill: var(--soft); } .chart line { stroke: var(--rule); }
.attacked, .attacker { color: var(--attacked); }
.no_attackers, .honest { color: var(--no_attackers); } .pretrained { color: var(--pretrained); }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round; }
polygon { fill: currentColor; opacity: .14; }
.pretrained polyline { stroke-dasharray: 2 4; } .pretrained polygon { display: none; }
.no_attackers polyline { stroke-dasharray: 7 3; }
.key { margin-right: 1rem; white-space: nowrap; } .key svg { width: 26px; height: 10px; }
.shares { display: grid; grid-template-columns: max-content 1fr max-content; gap: 2px .7rem;
  font-size: .85rem; align-items: center; }
.strip { display: flex; gap: 1px; height: 1.15rem; }
.strip i { flex: 1; background: currentColor; }
.strip .absent { background: none; border-bottom: 1px dotted var(--soft); }
img { max-width: 100%; }
details { border-top: 1px solid var(--rule); padding: .5rem 0; } summary { cursor: pointer; }
dl { columns: 17rem; font-size: .85rem; } dl div { break-inside: avoid; }
dt, dd { display: inline; margin: 0; } dt { color: var(--soft); }
"""

HEAD = """
<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title><style>{{ style | safe }}</style></head>
<body><main>
<h1>{{ title }}</h1>
"""

MACROS = """
{% macro show(table) %}
<section><h2>{{ table.title }}</h2><div class="scroll"><table>
<thead><tr>{% for cell in table.header %}<th scope="col">{{ cell }}</th>{% endfor %}</tr></thead>
<tbody>{% for row in table.rows %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</tbody></table></div><p class="note">{{ table.caption }}</p></section>
{% endmacro %}

{% macro facts(values) %}
<dl>{% for key, value in values.items() if value is not none %}
<div><dt>{{ key }}</dt> <dd>{{ value }}</dd></div>
{% endfor %}</dl>
{% endmacro %}

{% macro chart(c) %}
<section><h2>{{ c.title }} by round</h2>
<svg class="chart" viewBox="0 0 360 192" role="img" aria-label="{{ c.title }} by round">
{% for y, label in c.y_ticks %}
<line x1="42" x2="350" y1="{{ y }}" y2="{{ y }}"/>
<text x="36" y="{{ y + 4 }}" text-anchor="end">{{ label }}</text>
{% endfor %}
{% for x, label in c.x_ticks %}
<text x="{{ x }}" y="186" text-anchor="middle">{{ label }}</text>
{% endfor %}
{% for s in c.series %}
<g class="{{ s.kind }}"><polygon points="{{ s.band }}"/><polyline points="{{ s.line }}"/></g>
{% endfor %}
</svg></section>
{% endmacro %}

{% macro detail(view) %}
{% for problem in view.problems %}<p class="problem">{{ problem }}</p>{% endfor %}
{{ show(view.controls) }}
{% for note in view.details %}<p class="note">{{ note }}</p>{% endfor %}
{% if view.charts %}
<div class="pair">{% for c in view.charts %}{{ chart(c) }}{% endfor %}</div>
<p class="note">{% for kind, name in models.items() %}
<span class="key {{ kind }}"><svg><polyline points="0,5 26,5"/></svg> {{ name }}</span>
{% endfor %} Bands are 95% intervals.</p>
<h2>Clients' shares by round</h2>
<div class="shares">{% for row in view.shares %}
<span class="{{ row.role }}">{{ row.client }} {{ row.role }}</span>
<span class="strip {{ row.role }}">{% for cell in row.cells %}
{% if cell is none %}<i class="absent"></i>
{% else %}<i style="opacity:{{ '%.2f' % ([cell / 2, 1] | min) }}"></i>{% endif %}
{% endfor %}</span>
<span>{{ '-' if row.mean is none else '%.2fx' % row.mean }}</span>
{% endfor %}</div>
<p class="note">Stronger colour is more weight, blank is turned away, dotted is no update. The
figure is the mean share as a multiple of an equal one.
{% if view.shares | length < view.run.result.clients | length %}
Showing {{ view.shares | length }} of {{ view.run.result.clients | length }} clients.{% endif %}</p>
{% endif %}
<div class="pair">{% for table in view.filters %}{{ show(table) }}{% endfor %}</div>
{% if view.gallery %}
<h2>Triggers</h2>
<img alt="Test images, their Grad-CAM heat maps, and the same images with the trigger"
 src="data:image/png;base64,{{ view.gallery }}">
<p class="note">The first test images, whether or not the attack succeeded on them.
{% if view.run.result.trigger.lpips is none %}Set evaluation.lpips=true to measure LPIPS.
{% else %}Mean LPIPS {{ '%.4f' % view.run.result.trigger.lpips }}.{% endif %}</p>
{% endif %}
<h2>Scenario, versions and hardware</h2>
{{ facts(view.run.result.environment) }}
<p class="note">Model digest {{ view.run.result.model_digest }}</p>
<details><summary>Every setting</summary>{{ facts(view.run.settings) }}</details>
{% endmacro %}
"""

BODY = """
<p class="finding">{{ finding | join(' ') }}</p>
{% for cell in unfinished %}
<p class="problem">{{ cell.folder }}: {{ cell.error or 'not run yet' }}</p>
{% endfor %}
{% if single %}{{ detail(views[0]) }}
{% elif views %}
{% for table in tables %}{{ show(table) }}{% endfor %}
<h2>Each setting's first seed</h2>
{% for view in views %}
<details{{ ' open' if loop.first }}><summary>{{ view.title }}</summary>{{ detail(view) }}</details>
{% endfor %}
<p class="note">Every run has a page of its own in its folder.</p>
{% endif %}
</main></body></html>
"""

PAGE = MACROS + HEAD + BODY
