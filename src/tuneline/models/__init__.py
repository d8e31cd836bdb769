"""Load, resize, export and sample models."""

import logging

# Imported by peft, it warns of a missing kernel that only 4-bit inference on a CPU would use.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
