"""Credentials, made with the commands in the manual."""

import re
import subprocess

from support.processes import ROOT


def make_credentials(folder):
    manual = (ROOT / "docs/deployment.md").read_text()
    (commands,) = [b for b in re.findall(r"```sh\n(.*?)```", manual, re.S) if "openssl req" in b]
    subprocess.run(["bash", "-ec", commands], cwd=folder, check=True, capture_output=True)
