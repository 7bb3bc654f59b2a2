"""Runs the GPU's tests, and then its benchmarks, within a time limit. It installs nothing."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from bench import store

ROOT = Path(__file__).parent.parent
# Of the whole limit. What the tests leave over goes to the benchmarks.
TESTS_SHARE = 0.4
# A stage starts nothing new this long before its end, and has as long again after an interrupt.
GRACE_SECONDS = 12
MOST_WORKERS = 16


def run_stage(arguments, end, log):
    """Runs pytest until the clock reads `end`, and returns whether nothing failed."""
    log.unlink(missing_ok=True)
    limits = f"--deadline={end - 2 * GRACE_SECONDS}", f"--outcomes={log}"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "bench.outcomes"]
    # A hub that cannot be reached is tried for minutes, and workers would fight over threads.
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [*command, *limits, *arguments], cwd=ROOT, env=environment, start_new_session=True
    ) as process:
        # After an interrupt pytest still prints its report, unless a kernel hangs.
        for moment, how in ((end - GRACE_SECONDS, signal.SIGINT), (end, signal.SIGKILL)):
            try:
                return process.wait(max(0, moment - time.time())) == 0
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, how)
    return False


def summary(log):
    """Counts the outcomes in `log`, and names what failed or never ended."""
    marked = [line.split(" ", 2)[1:] for line in log.read_text().splitlines() if line[:2] == "> "]
    outcomes = {test: outcome for outcome, test in marked}
    kinds = sorted(set(outcomes.values()))
    counts = ", ".join(f"{[*outcomes.values()].count(kind)} {kind}" for kind in kinds)
    faults = [
        f"  {how} {test}" for test, how in outcomes.items() if how in ("failed", "unfinished")
    ]
    return "\n".join([f"{log}: {counts or 'nothing ran'}", *faults[:20]])


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=store.DIRECTORY, help="for results and logs")
    parser.add_argument("--seconds", type=float, default=570, help="the limit on the whole run")
    parser.add_argument("--only", choices=["tests", "bench"], help="gives one stage all the time")
    parser.add_argument("--trained", type=Path, help="holds the clones NTIRE2024_ESR and IMDN")
    parser.add_argument("-k", default="", help="selects tests and benchmarks, as in pytest")
    parser.add_argument(
        "--rehearse", action="store_true", help="at tiny sizes in the PTX simulator, timing nothing"
    )
    given, start = parser.parse_args(), time.time()
    out = given.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)))
    tests = ["tests", f"-n{workers}", "--dist=loadgroup", "-k", given.k]
    tests += ["--ptx=sm_90"] if given.rehearse else ["-mcuda", "--long"]
    # Compiling from cold would take the time of all the other benchmarks.
    bench = ["bench", "-mcuda", f"--results={out}", "-k", given.k or "not cold_compile"]
    bench += [
        f"-n{workers}",
        "--dist=loadgroup",
        "--benchmark-disable",
        *(["--rehearse"] if given.rehearse else []),
    ]
    if given.trained:
        bench.append(f"--trained={given.trained.resolve()}")
    stages = {"tests": (tests, 1 if given.only else TESTS_SHARE), "bench": (bench, 1)}
    logs, is_fine = [], True
    for name, (arguments, share) in stages.items():
        if given.only in (None, name):
            logs.append(out / f"{name}.log")
            is_fine &= run_stage(arguments, start + share * given.seconds, logs[-1])
    for log in logs:
        print(summary(log) if log.exists() else f"{log}: pytest did not start")
    sys.exit(not is_fine)


if __name__ == "__main__":
    main()
