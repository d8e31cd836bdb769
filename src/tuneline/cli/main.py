"""The table of commands, and turning errors into messages and exit codes."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import NoReturn

from cyclopts import App, CycloptsError, Group

from tuneline.errors import Refused, TunelineError

# A command's module is imported only when it is needed, and imports its work inside the function.
COMMANDS = {
    "Prepare": {
        "init": "starting:init",
        "import": "starting:import_",
        "check": "check:check",
        "preview": "preview:preview",
        "fetch": "check:fetch",
    },
    "Train": {"run": "run:run", "generate": "generate:generate"},
    "On a cluster": {
        "submit": "cluster:submit",
        "cancel": "cluster:cancel",
        "shell": "cluster:shell",
        "workspace": "workspace:app",
    },
    "Watch": {
        "status": "watching:status",
        "logs": "watching:logs",
        "why": "watching:why",
        "report": "report:report",
    },
    "Publish and score": {
        "advance": "releasing:advance",
        "adopt": "releasing:adopt",
        "export": "export:export",
        "publish": "releasing:publish",
        "evaluate": "releasing:evaluate",
        "scores": "releasing:scores",
        "registry": "registry:app",
    },
}


def build() -> App:
    app = App(
        name="tuneline",
        help="Take a fine-tune from one YAML file to a published, scored model.",
        version=lambda: version("tuneline"),
        result_action="return_value",
    )
    for position, (title, commands) in enumerate(COMMANDS.items()):
        group = Group(title, sort_key=position)
        for name, target in commands.items():
            app.command(f"tuneline.cli.{target}", name=name, group=group)
    return app


class _Stderr(logging.Handler):
    """Looks the stream up for each line: a progress bar replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A closed terminal or a full disk must not stop a save.
            print(self.format(record), file=sys.stderr, flush=True)


def _log_to_stderr() -> None:
    log = logging.getLogger("tuneline")
    log.handlers = [_Stderr()]
    log.setLevel(logging.INFO)
    log.propagate = False
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "DATASETS_VERBOSITY": "error",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }.items():
        os.environ.setdefault(name, value)


def execute(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit code. A command returns its code, or None for 0."""
    _log_to_stderr()
    try:
        return int(build()(arguments, exit_on_error=False) or 0)
    except CycloptsError:
        return Refused.exit_code
    except TunelineError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        if error.errno is None:
            raise
        print(f"{error.filename or 'tuneline'}: {error.strerror}.", file=sys.stderr)
        return 1


def main() -> NoReturn:
    sys.exit(execute(sys.argv[1:]))
