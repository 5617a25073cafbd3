"""A spawned process imports its task's module, so this one imports little."""

import gc
import json
import multiprocessing
import os
import sys


def describe_process(path, module, **others):
    found = {"pid": os.getpid(), "name": multiprocessing.current_process().name, "imported": module in sys.modules}
    path.write_text(json.dumps(found | {"collects": gc.isenabled(), "SET_LATER": os.environ.get("SET_LATER")}))
