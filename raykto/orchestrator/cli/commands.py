"""The `raykto` command. Heavy imports wait until the options are known to be good."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from raykto import __version__
from raykto.orchestrator.cli import terminal
from raykto.orchestrator.cli.options import Parser, parse
from raykto.orchestrator.cluster.environments import collect_seldom
from raykto.orchestrator.masking import for_terminal
from raykto.orchestrator.places import default_cache
from raykto.workers.errors import RunError, UsageError
from raykto.workers.objectives import OBJECTIVES

USAGE = f"""usage: raykto COMMAND [options]

  {" | ".join(OBJECTIVES)}   train; with no options, `raykto kto` runs the demo
  inspect                 show what would be trained on, without Ray or weights
  cache                   list or prune the cache

`raykto COMMAND --help` lists a command's options."""


def _train(objective: str, arguments: list[str]) -> None:
    request, _ = parse(objective, arguments)
    terminal.set_up(request.config.verbose)
    collect_seldom()
    from raykto.orchestrator.cli.job import launch

    launch(request)


def _inspect(arguments: list[str]) -> None:
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--objective=") else [word])]
    objective = words[words.index("--objective") + 1] if "--objective" in words[:-1] else "kto"
    parser = Parser(prog="raykto inspect")
    parser.add_argument("--objective", choices=list(OBJECTIVES), default="kto", help="Whose view of the data.")
    parser.add_argument("--json", action="store_true", help="Print each kept example's token ids as a line.")
    parser.add_argument("--examples", type=int, default=3, help="How many examples to show.")
    request, values = parse(objective, arguments, parser=parser)
    terminal.set_up(request.config.verbose, sys.stderr)
    from raykto.orchestrator.cli.inspection import inspect

    inspect(request, values.json, values.examples)


def _cache(arguments: list[str]) -> None:
    parser = Parser(prog="raykto cache", description="List the cache, or remove what has not been used lately.")
    parser.add_argument("action", nargs="?", choices=["list", "prune"], default="list")
    parser.add_argument("--cache", type=str, default=default_cache(), help="Folder or URI.")
    parser.add_argument("--older_than", type=float, default=30.0, help="For prune: days since the last use.")
    values = parser.parse_args(arguments)
    from raykto.orchestrator.data.cache import Cache

    cache = Cache.at(values.cache)
    if values.action == "prune":
        print(f"Removed {cache.prune(values.older_than) / 1e6:,.1f} MB.")
    print(for_terminal(cache.describe()))


def _dispatch(arguments: list[str]) -> None:
    command, *rest = arguments or ["--help"]
    if command in OBJECTIVES:
        _train(command, rest)
    elif command in ("inspect", "cache"):
        {"inspect": _inspect, "cache": _cache}[command](rest)
    elif command in ("--help", "-h", "--version"):
        print(__version__ if command == "--version" else USAGE)
    else:
        raise UsageError(f"There is no command `{command}`. See `raykto --help`.")


def outcome(action: Callable[[], object]) -> tuple[int, str]:
    """The exit status, and what to tell the user."""
    status, message = _attempt(action)
    return status, for_terminal(message)


def _attempt(action: Callable[[], object]) -> tuple[int, str]:
    try:
        action()
    except UsageError as error:
        return 2, f"error: {error}"
    except RunError as error:
        return 1, f"failed: {error}"
    except KeyboardInterrupt:
        return 1, "stopped: run the same command again to continue."
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 1, ""
    except Exception:
        return 1, traceback.format_exc()
    return 0, ""


def _leave(status: int) -> NoReturn:
    """Everything is written by now, and taking torch and Ray apart object by object costs seconds."""
    atexit._run_exitfuncs()
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def main(arguments: list[str] | None = None) -> NoReturn:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status, message = outcome(lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))
    if message:
        print(message, file=sys.stderr)
    _leave(status)
