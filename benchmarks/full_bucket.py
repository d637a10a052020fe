"""Does a save cost the same in a bucket that already holds many of its job's objects?

    python benchmarks/full_bucket.py [--mib 256] [--stored 250000] [--page 0.15]

Two stand-ins for S3 run in this process, and take `--page` seconds for each page of a listing. One
is empty, and one holds `--stored` objects of the job, in both today's layout and the released one.
In each, by turns, an image is saved and then saved again with a tenth changed. At the end the full
one is listed, as pruning does.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from data_path import MIB, save

from decamp.executors.images import layout
from support.bucket import Bucket

ROUNDS = 5


def older(number: int) -> str:
    if number % 2:
        return f"{layout.job_folder('job')}/chunks/1-0-attempt-{number:06d}"
    return f"{layout.pack_folder('job', number % 50, 0)}/{number:016x}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--stored", type=int, default=250_000)
    parser.add_argument("--page", type=float, default=0.15)
    given = parser.parse_args()
    with Bucket(given.page) as empty, Bucket(given.page) as full:
        stores = {empty: empty.open(), full: full.open()}
        full.add({older(number): b"x" for number in range(given.stored)})
        seconds: dict[Bucket, list[float]] = {empty: [], full: []}
        for step in range(100, 100 + 2 * ROUNDS, 2):
            for bucket, store in stores.items():
                bucket.requests.clear()
                began = time.monotonic()
                save(store, given.mib * MIB, step + 1, save(store, given.mib * MIB, step))
                seconds[bucket].append(time.monotonic() - began)
                for key in [key for kind, key in bucket.requests if kind == "put"]:
                    bucket.remove(key)
        for name, bucket in {"empty": empty, "full": full}.items():
            counts = ", ".join(f"{bucket.count(kind)} {kind}s" for kind in ("put", "list", "get"))
            print(f"{name}: two saves take {statistics.median(seconds[bucket]):.2f} s, {counts}")
        ratio = statistics.median(seconds[full]) / statistics.median(seconds[empty])
        print(f"full, to empty: {ratio:.2f}, at a load of {os.getloadavg()[0]:.1f}")
        began = time.monotonic()
        found = stores[full].list(layout.job_folder("job"))
        print(f"listing all {len(found)} takes {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
