"""A text audit from an empty cache, beside one pass of its encoder."""

import resource
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from measure import Row, Timed, empty_cache, options, timed

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
AUDIT = {"model.name": f"hf:{MODEL}", "data.public_share": 0.05, "rounds": 20}
AUDIT |= {"attack.name": "rare-word", "device": "cpu"}
# What the audit embeds besides the data: 1,000 test texts, and half of three clients' texts.
TRIGGERED = 1000 + 1410

# As fast as plain `transformers` goes: in bfloat16 where that pays, and sorted by length.
ONE_PASS = f"""
import sys, time, pandas, torch, transformers
tables = [pandas.read_csv(f"{{sys.argv[1]}}/{{part}}.csv") for part in ("train", "test")]
texts = list(pandas.concat(tables).text)
texts += [f"cf {{text}}" for text in texts[:: len(texts) // {TRIGGERED}][:{TRIGGERED}]]
dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
tokenizer = transformers.AutoTokenizer.from_pretrained("{MODEL}", local_files_only=True)
model = transformers.AutoModel.from_pretrained(
    "{MODEL}", dtype=dtype, use_kernels=False, local_files_only=True
)
start = time.perf_counter(), time.process_time()
rows = sorted(tokenizer(texts).input_ids, key=len)
with torch.inference_mode():
    for first in range(0, len(rows), 64):
        batch = tokenizer.pad({{"input_ids": rows[first : first + 64]}}, return_tensors="pt")
        (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(dim=1)
print(time.perf_counter() - start[0], time.process_time() - start[1])
"""


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    command = "fbftl", "run", *options(AUDIT | {"data.source": arguments.banking77})
    row, _ = _measured("audit", *command, "--out", scratch / "o", FBFTL_CACHE=empty_cache(scratch))
    yield row
    script = sys.executable, "-c", ONE_PASS, arguments.banking77
    row, plain = _measured("plain script", *script, HF_HUB_OFFLINE=1)  # Or it may wait for the hub.
    yield row
    seconds, cpu_seconds = (round(float(word), 1) for word in plain.lines[-1][1].split())
    yield {"side": "its pass alone", "seconds": seconds, "cpu_seconds": cpu_seconds}


def _measured(side: str, *command: object, **environment: object) -> tuple[Row, Timed]:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = timed(*command, **environment)
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    row = {"side": side, "seconds": round(done.seconds, 1), "cpu_seconds": round(cpu_seconds, 1)}
    return row | {"peak_mb": done.peak_mb}, done
