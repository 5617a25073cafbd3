"""`python -m rigserve.patches.tuning SHAPES RELEASE` tunes the first visible card, and stores the result.

SHAPES is a KernelShapes as JSON, and RELEASE is the release that the tuning file records for it.
"""

import sys

from rigserve.common.errors import UserError
from rigserve.patches.tuning.search import tune
from rigserve.placement.tuning.workload import KernelShapes

if __name__ == "__main__":
    try:
        tune(KernelShapes.model_validate_json(sys.argv[1]), sys.argv[2])
    except UserError as error:
        sys.exit(str(error))
