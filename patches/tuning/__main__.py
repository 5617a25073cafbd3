"""`python -m rigserve.patches.tuning WORKLOAD RELEASE` tunes the first visible card, and stores the result."""

import sys

from rigserve.common.errors import UserError
from rigserve.patches.tuning.search import tune
from rigserve.placement.tuning.workload import KernelShapes

if __name__ == "__main__":
    try:
        tune(KernelShapes.model_validate_json(sys.argv[1]), sys.argv[2])
    except UserError as error:
        sys.exit(str(error))
