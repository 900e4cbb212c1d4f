"""The `pipeline` command, saving many times a second so that short trials meet its saves.

The weights "trial-weights" come from the address and checksum in TRIAL_WEIGHTS.
"""

import os
import sys

from pipeline.cli import ENVIRONMENT, cli, stop_promptly


def main() -> None:
    os.environ.update(ENVIRONMENT)
    stop_promptly()
    from pipeline.encoding import extraction
    from pipeline.nets import weights
    from pipeline.training import checkpoints

    checkpoints.SECONDS_BETWEEN = 0.2
    extraction.FIRST_WAIT_SECONDS = extraction.LONGEST_WAIT_SECONDS = 0.2
    weights.CATALOGUE["trial-weights"] = [weights.Source(*os.environ["TRIAL_WEIGHTS"].split())]
    print("Beginning.", file=sys.stderr, flush=True)
    cli(prog_name="pipeline")


if __name__ == "__main__":
    main()
