"""A worker process: reads one chunk per line as JSON, and answers with the bytes of its rows."""

import json
import os
import sys
from contextlib import suppress

from .recipes import RECIPES
from .simulator import Chunk, Simulator


def serve(name: str) -> None:
    """Record chunks of the dataset `name` until the parent goes away."""
    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # MuJoCo prints its warnings, which must not land among the rows
        simulator = Simulator(RECIPES[name])
        for line in sys.stdin:
            answers.write(simulator.play(Chunk(*json.loads(line))).tobytes())
            answers.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
    os._exit(0)  # an open renderer would print a traceback on the way out
