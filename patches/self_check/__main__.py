"""`python -m rigserve.patches.self_check NAME [ARGUMENTS]` runs one check and prints its findings as JSON.

ARGUMENTS is a JSON object.
"""

import json
import sys
from importlib import import_module

if __name__ == "__main__":
    name, arguments = sys.argv[1], json.loads(sys.argv[2]) if sys.argv[2:] else {}
    print(json.dumps(list(import_module(f"{__package__}.{name}").check(**arguments))))
