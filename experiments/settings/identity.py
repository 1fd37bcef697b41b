"""Which settings make a run the run that it is."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from stepcredit.experiments.settings.loading import flatten, in_use

# These change how long, how fast or how verbosely a run goes, but not what it learns.
_FREE = re.compile(
    r"iterations|eval\.every|env\.(workers|timeout|max_error_share)"
    r"|(checkpoint|log|mesh|compute)\..*"
)
_LONGEST_NAME = 100


def differences(stored: ConfigDict, wanted: ConfigDict) -> list[str]:
    """In words, the settings by which `wanted` would give other results than `stored`."""
    # Through JSON, as stored values have been: a tuple there is a list.
    old, new = (json.loads(json.dumps(flatten(c))) for c in (stored, wanted))
    return [
        f"{key}={old.get(key)!r} (now {new.get(key)!r})"
        for key in old | new
        if old.get(key) != new.get(key) and not _FREE.fullmatch(key) and in_use(stored, key)
    ]


def default_workdir(spec: str, changed: Mapping[str, Any]) -> Path:
    """`runs/NAME[-SIZE][,KEY=VALUE…]`, with a hash where the name had to be simplified."""
    overrides = [f"{key}={changed[key]}" for key in sorted(changed) if not _FREE.fullmatch(key)]
    exact = ",".join([re.sub(r"\.py(:|$)", "-", Path(spec).name).rstrip("-"), *overrides])
    name = re.sub(r"[^\w.,=+-]+", "_", exact, flags=re.ASCII)[:_LONGEST_NAME]
    if name != exact:
        name += "-" + hashlib.sha256(exact.encode()).hexdigest()[:8]
    return Path("runs", name)
