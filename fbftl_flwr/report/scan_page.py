"""A scan's report: one offline page."""

import base64
from pathlib import Path

import jinja2

from fbftl_flwr.disk.files import write_bytes
from fbftl_flwr.report.page import refuse_to_overwrite
from fbftl_flwr.report.scan_summary import scan_finding, scan_method, scan_problems, scan_table
from fbftl_flwr.report.template import HEAD, MACROS, STYLE
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.store.scan_result import CLASSES_SHOWN, read_scan

BODY = """
{% for sentence in finding %}<p class="finding">{{ sentence }}</p>{% endfor %}
{% for problem in problems %}<p class="problem">{{ problem }}</p>{% endfor %}
{% if picture %}
<h2>Recovered triggers</h2>
<img alt="For each class a mask, its trigger, and a held-out image without and with the trigger"
 src="data:image/png;base64,{{ picture }}">
<p class="note">From the left: {{ pictured | map(attribute='name') | join(', ') }}. Any model has
such triggers; only one that is far smaller than the rest points to a backdoor.</p>
{% endif %}
{{ show(table) }}
<p class="note">{{ method }}</p>
<h2>Model, versions and hardware</h2>
{{ facts({'model': result.model, 'data': result.data, 'seed': result.seed}) }}
{{ facts(result.environment) }}
<p class="note">Model digest {{ result.model_digest }}</p>
</main></body></html>
"""


def write_scan_report(path: Path) -> Path:
    folder, result = RunFolder(path), read_scan(path)
    refuse_to_overwrite(folder.path, {"report.html": r"<!doctype html>.*<title>Backdoor scan: "})
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(
        MACROS + HEAD + BODY
    )
    picture = folder.gallery_file
    page = template.render(
        title=f"Backdoor scan: {folder.path.name}",
        style=STYLE,
        result=result,
        finding=scan_finding(result),
        problems=scan_problems(result),
        table=scan_table(result),
        method=scan_method(result),
        picture=base64.b64encode(picture.read_bytes()).decode() if picture.is_file() else None,
        pictured=result.findings[:CLASSES_SHOWN],
    )
    write_bytes(report := folder.path / "report.html", page.lstrip().encode(errors="replace"))
    return report
