import json
import sys
from importlib import import_module

if __name__ == "__main__":
    print(json.dumps(list(import_module(f"{__package__}.{sys.argv[1]}").check())))
