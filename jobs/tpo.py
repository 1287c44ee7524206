#!/usr/bin/env python3
"""TPO as a Ray job. `--help` lists the options."""

import sys

from raykto.orchestrator.cli import main

main(["tpo", *sys.argv[1:]])
