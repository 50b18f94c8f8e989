"""A file that gains a line with every finished fit, so that an interrupted study can go on."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from latentmundlak.errors import ModelError
from latentmundlak.storage.archive import path_of

HEADER = b'{"latentmundlak_study": 1}\n'

type Record = dict[str, Any]


class Journal:
    """Records by the fingerprint of what was fitted, and by replication. Without a path they stay in memory."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = None if path is None else path_of(path)
        self.records: dict[tuple[str, int], Record] = {}
        if self.path is not None:
            try:
                self._open(self.path)
            except OSError as error:
                raise ModelError(f"file= must be a file that can be written: {error}") from None

    def _open(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab+") as file:
            file.seek(0)
            start = file.read(len(HEADER))
            if not HEADER.startswith(start):
                raise ModelError(f"{path} is not the record of a study, and was left as it is. Choose another file=.")
            file.write(HEADER[len(start) :])
            line = b"\n"
            for line in file:
                with suppress(ValueError, KeyError, TypeError):  # cut short by the interruption: that fit is redone
                    self._keep(json.loads(line))
            if not line.endswith(b"\n"):
                file.write(b"\n")

    def _keep(self, record: Record) -> None:
        self.records[record["fingerprint"], record["replication"]] = record

    def add(self, record: Record) -> None:
        self._keep(record)
        if self.path is not None:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
