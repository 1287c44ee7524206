#!/usr/bin/env python3
"""SFT as a Ray job. `--help` lists the options."""

import sys

from raykto.orchestrator.cli import main

main(["sft", *sys.argv[1:]])
