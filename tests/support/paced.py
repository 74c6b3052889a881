"""Runs a node whose steps compute nothing, and take the time that a profile gives for them.

    python -m tests.support.paced PROFILE prefiller|decoder MODEL [FLAGS]

Like a GPU, it starts on a step when the one before has ended, whatever the host does meanwhile. KV does move
between such nodes, but means nothing, and every answer repeats one token.
"""

import sys
import time
from pathlib import Path

from kvbaton.bench.profile_file import Profile, StepTimes
from kvbaton.cli.main import main
from kvbaton.executor import executor
from kvbaton.scheduler.batch import StepOutput

TOKEN = 70


class PacedExecutor(executor.RankExecutor):
    times = None

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._free_at = 0.0
        self._steps = {}

    def launch(self, buffer, batches):
        [batch] = batches
        context = sum(sequence.num_computed_tokens for sequence in batch.decodes)
        seconds = self.times.step(len(batch.decodes), context, [each[1:] for each in batch.chunks])
        self._free_at = max(self._free_at, time.monotonic()) + seconds
        self._steps[buffer] = batch, self._free_at

    def finalize(self, buffer, masks):
        pass

    def read(self, buffer):
        batch, ends_at = self._steps.pop(buffer)
        time.sleep(max(0, ends_at - time.monotonic()))
        for _ in self.engine.pools[0] if batch.peer_chunks else ():
            self.engine.counter.bump()
        return [StepOutput(finished_at=time.monotonic(), tokens=[[TOKEN] for _ in batch.decodes])]


def run(profile, *arguments):
    PacedExecutor.times = StepTimes(Profile.load(Path(profile)))
    executor.RankExecutor = PacedExecutor
    return main(list(arguments))


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
