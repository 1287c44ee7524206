#!/usr/bin/env python3
"""KTO as a Ray job. `--help` lists the options."""

import sys

from raykto.orchestrator.cli import main

main(["kto", *sys.argv[1:]])
