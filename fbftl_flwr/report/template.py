"""The page's markup and script. They live in a module because Flower's bundles leave HTML out."""

# The only script. It shows a chart's exact values under the pointer, a finger or the arrow keys.
TOOLTIPS = """
const tip = document.getElementById('tooltip'), cursor = document.getElementById('cursor');
const hide = () => { tip.hidden = cursor.hidden = true; };
const within = (value, most) => Math.max(0, Math.min(value, most));
for (const chart of document.querySelectorAll('.chart')) {
  const {plot, columns, rows, cells, texts} = JSON.parse(chart.dataset.readings);
  let column = 0, row = 0;
  const grid = () => {
    const box = chart.firstElementChild.getBoundingClientRect();
    return [box.left + plot[0] * box.width, box.top + plot[1] * box.height,
      plot[2] * box.width / columns.length, plot[3] * box.height / rows.length];
  };
  const show = () => {
    const [left, top, width, height] = grid(), x = left + column * width, y = top + row * height;
    tip.textContent = [rows[row], columns[column], texts[cells[row][column]]]
      .filter(Boolean).join('\\n');
    tip.hidden = cursor.hidden = false;
    Object.assign(cursor.style,
      {left: x + 'px', top: y + 'px', width: width + 'px', height: height + 'px'});
    const page = document.documentElement;
    tip.style.left = within(x + width / 2, page.clientWidth - tip.offsetWidth) + 'px';
    tip.style.top = within(y - tip.offsetHeight - 4, page.clientHeight - tip.offsetHeight) + 'px';
  };
  chart.onpointermove = chart.onpointerdown = event => {
    const [left, top, width, height] = grid();
    column = within(Math.floor((event.clientX - left) / width), columns.length - 1);
    row = within(Math.floor((event.clientY - top) / height), rows.length - 1);
    show();
  };
  chart.onkeydown = event => {
    const moves = {ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1]};
    if (!moves[event.key]) return;
    event.preventDefault();
    column = within(column + moves[event.key][0], columns.length - 1);
    row = within(row + moves[event.key][1], rows.length - 1);
    show();
  };
  chart.onpointerleave = event => { if (event.pointerType !== 'touch') hide(); };
  chart.onblur = hide;
}
addEventListener('scroll', hide, true);
"""

PAGE = """
{% macro heading(title) %}{% if title %}<h2>{{ title }}</h2>{% endif %}{% endmacro %}
{% macro note(text) %}{% if text %}<p class="note">{{ text }}</p>{% endif %}{% endmacro %}

{% macro words(text) %}{% for piece in text | around_spans %}
{% if loop.index is even %}<span class="span">{{ piece }}</span>{% else %}{{ piece }}{% endif %}
{% endfor %}{% endmacro %}

{% macro table(part) %}
<table{{ ' class=wide' if part.header | length > 3 }}><thead><tr>
{% for cell in part.header %}<th scope="col"{{ ' class=plain' if cell is plain }}>{{ cell }}</th>
{% endfor %}</tr></thead><tbody>
{% for row in part.rows %}<tr>{% for cell in row %}
<td data-column="{{ part.header[loop.index0] }}"
 class="{{ 'key ' if loop.index <= part.keys }}{{ 'plain' if cell is plain }}">
<div>{% if cell.link %}<a href="{{ cell.link }}">{{ words(cell) }}</a>
{%- elif cell.best %}<b>{{ words(cell) }}</b>{% else %}{{ words(cell) }}{% endif %}</div></td>
{% endfor %}</tr>
{% endfor %}</tbody></table>
{% endmacro %}

{% macro figure(chart, drawn) %}
<figure style="--scale: {{ drawn.scale }}">{{ heading(chart.title) }}<div class="scroll">
<div class="chart" role="img" aria-label="{{ chart.title }}" tabindex="0"
 data-readings='{{ drawn.readings | tojson }}'>{{ drawn.svg | safe }}</div></div>
{{ note(chart.caption) }}</figure>
{% endmacro %}

{% macro show(blocks) %}{% for block in blocks %}{% set kind = block | kind %}
{% if kind == 'Notes' %}
{% for line in block.lines %}<p class="{{ block.style }}">{{ line }}</p>{% endfor %}
{% elif kind == 'Table' %}
{{ heading(block.title) }}{% for part in block | narrow %}{{ table(part) }}{% endfor %}
{{ note(block.caption) }}
{% elif kind == 'Charts' %}
<div class="charts">
{% for chart in block.charts[:block.most] %}{{ figure(chart, chart | inline) }}{% endfor %}</div>
{% if block.most and block.charts | length > block.most %}
<p class="problem">These are the first {{ block.most }} of {{ block.charts | length }} such charts.
The option --figures of fbftl report draws them all, and the tables hold every setting.</p>
{% endif %}
{% elif kind == 'Picture' %}
{{ heading(block.title) }}<img alt="{{ block.description }}"
 src="data:image/png;base64,{{ block.file.read_bytes() | base64 }}">{{ note(block.caption) }}
{% elif kind == 'Code' %}
{{ heading(block.title) }}<pre>{{ block.text }}</pre>{{ note(block.caption) }}
{% elif kind == 'Facts' %}
<dl>{% for key, value in block.values.items() if value is not none %}
<div><dt>{{ key }}</dt> <dd>{{ value }}</dd></div>
{% endfor %}</dl>
{% elif kind == 'Folded' %}
<details{{ ' open' if block.open }}><summary>{{ block.title }}</summary>{{ show(block.blocks) }}
</details>
{% elif kind == 'Samples' and samples %}{{ show(block.blocks) }}
{% endif %}
{% endfor %}{% endmacro %}

<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:;
 style-src 'unsafe-inline'; script-src 'sha256-{{ digest | base64 }}'">
<title>Backdoor {{ page.kind }}: {{ page.name }}</title><style>{{ style | safe }}</style></head>
<body><main>
<h1>Backdoor {{ page.kind }}: {{ page.name }}</h1>
<nav>{% for link in page.links %}<a href="{{ link.href }}">{{ link.text }}</a>{% endfor %}
{% for name, content in downloads.items() %}
<a download="{{ name }}" href="data:application/octet-stream;base64,{{ content | base64 }}">
{{- name }}</a>
{% endfor %}</nav>
{{ show(page.blocks) }}
</main><div id="cursor" hidden></div><div id="tooltip" role="status" hidden></div>
<script type="module">{{ script | safe }}</script></body></html>
"""
