"""`python -m patches.tuning WORKLOAD RELEASE` tunes the first visible card, and stores the result."""

import sys

from patches.tuning.search import tune
from placement.errors import UserError
from placement.workload import Workload

if __name__ == "__main__":
    try:
        tune(Workload.model_validate_json(sys.argv[1]), sys.argv[2])
    except UserError as error:
        sys.exit(str(error))
