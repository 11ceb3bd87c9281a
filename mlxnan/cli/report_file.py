"""`--json FILE` and `--html FILE`."""

import json
import os
from pathlib import Path
from typing import Any

from mlxnan.cli.usage import UsageError
from mlxnan.core import ranks


class ReportFile:
    """Refuses a path that cannot be written before the run starts, and loses nothing by asking."""

    def __init__(self, path: str, script: str) -> None:
        self.path = os.path.abspath(path)  # the script may change directory
        if os.path.isfile(path) or not os.path.exists(path):  # not for /dev/stdout
            self.path = str(ranks.own_path(Path(self.path)))
        existed = os.path.lexists(self.path)
        if (
            os.path.exists(self.path)
            and os.path.exists(script)
            and os.path.samefile(self.path, script)
        ):
            raise UsageError(f"the report would overwrite the script {script}")
        try:
            open(self.path, "a").close()
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
        if not existed:
            os.remove(self.path)

    def write(self, text: str) -> None:
        with open(self.path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text + "\n")

    def write_json(self, fields: dict[str, Any]) -> None:
        self.write(json_text(fields))


def json_text(fields: dict[str, Any]) -> str:
    return json.dumps(fields, indent=2, allow_nan=False)
