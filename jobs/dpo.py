#!/usr/bin/env python3
"""DPO as a Ray job. `--help` lists the options."""

import sys

from raykto.orchestrator.cli import main

main(["dpo", *sys.argv[1:]])
