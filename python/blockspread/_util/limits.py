"""Upper limits on sizes, all far above real use. docs/limits.md lists them.

The core's fixed arrays set two more: `_core.MAX_DEVICES`, and 16 axes for a tensor.
"""

from typing import Any

from .. import _core

# A config. The core checks these; csrc/models/config.h says what each covers.
LAYERS = _core.MAX_LAYERS
VOCAB_SIZE = _core.MAX_VOCABULARY  # also a loss's classes
WIDTH = _core.MAX_WIDTH
HEADS = _core.MAX_HEADS
POSITIONS = _core.MAX_POSITIONS
DISTANCE = _core.MAX_DISTANCE
CLASSES = _core.MAX_CLASSES
NUMBER = _core.MAX_NUMBER

# A model.
PARAMETERS = 2**44
LORA_RANK = 2**16

# A call.
BATCH_POSITIONS = 2**30 - 1  # of each input, padding included; the core checks it too
TOKENS = 2**26  # of a workload's batch, and of all the sequences of one generation
BEAMS = 2**12
STOP_BYTES = 2**15  # of all the stop strings
REPLICAS = 2**20

# A file.
NESTING = 100
JSON_BYTES = 2**26
MANIFEST_BYTES = 2**30  # a manifest holds the caller's `extra`, and a run's whole history
PICKLE_BYTES = 2**25  # a tensor takes about 150 bytes and 35 instructions
PICKLE_INSTRUCTIONS = 2**21
DATA_BYTES = 2**34  # of a line, a JSON value or a document; data files themselves are streamed
# A gzip file may unpack to UNPACKED_BYTES, or to UNPACKED_RATIO times its own size.
UNPACKED_BYTES = 2**27
UNPACKED_RATIO = 200

_CONTAINERS = (dict, list, tuple)


def check_nesting(name: str, value: Any) -> None:
    """Refuses deep nesting, so that recursive code can safely print, compare and save the value."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(NESTING):
        if not level:
            return
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        # Deduplicate by identity, or a list that holds itself twice would double at each level.
        found = {
            id(item): item for items in inside for item in items if isinstance(item, _CONTAINERS)
        }
        level = list(found.values())
    if level:
        raise ValueError(f"{name} is nested more than {NESTING} levels deep")
