"""`python -m tests.simulation --schedules 100000`: the long run, or the replay of one seed."""

import argparse
import gc
import time
from collections import Counter

from tests.simulation.schedule import simulate

REPORT_EVERY = 5000


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--trace", action="store_true", help="print every event")
    arguments = parser.parse_args()
    gc.freeze()
    gc.set_threshold(20_000)  # A schedule's objects live until it ends, so earlier collections find nothing.
    seeds, tally = range(arguments.first, arguments.first + arguments.schedules), Counter()
    for done in range(0, len(seeds), REPORT_EVERY):
        share = seeds[done : done + REPORT_EVERY]
        simulate(share, tally, print if arguments.trace else None)
        print(
            f"{done + len(share):,} schedules, no violation, {time.process_time():.1f} s of CPU", flush=True
        )
    for name, count in sorted(tally.items()):
        print(f"{count:>12,} {name}")


if __name__ == "__main__":
    main()
