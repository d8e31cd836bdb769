"""Record in run.json that a stage had to give something up, and ask the launcher for a restart."""

from dataclasses import dataclass
from typing import Any

from tuneline.errors import TunelineError
from tuneline.runs.folder import RunFolder


@dataclass(frozen=True)
class Fallback:
    stage: str
    plan: dict[str, Any]  # The stage's new entry in run.json.
    sentence: str  # It replaces any earlier one with the same words before its first colon.

    def keep(self, run: RunFolder) -> None:
        record = run.record()
        assert record is not None
        choices, subject = record["choices"], self.sentence.partition(":")[0] + ":"
        others = [old for old in choices.get("fallbacks", []) if not old.startswith(subject)]
        choices["fallbacks"] = [*others, self.sentence]
        choices["stages"][self.stage] = self.plan
        run.write_record(record)


class Restart(TunelineError):
    """One of several ranks needs a fallback, and cannot tell the others in the middle of a step.

    The launcher ends all ranks, records the fallback and starts them again. The rank does not
    write run.json itself, because rank 0 may be writing it at the same moment.
    """

    default_id = "restart"

    def __init__(self, fallback: Fallback) -> None:
        super().__init__(fallback.sentence)
        self.fallback = fallback
