"""Times contenders on a workload, in turns. Each has a forked process, so this needs Linux."""

import multiprocessing
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor

ROUNDS = 5


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def start(contender, workload):
    """In the contender's process: builds it and runs the first epoch."""
    global epoch, baseline
    baseline = peak_megabytes()
    epoch = contender(workload)
    return epoch()


def run_epoch():
    return epoch(), peak_megabytes() - baseline


def race(name, workload, ours, others):
    """Prints a row of a Markdown table. `others` maps a label to a contender."""
    contenders = [ours, *others.values()]
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("fork")) for _ in contenders]
    firsts = [p.submit(start, c, workload).result() for p, c in zip(pools, contenders, strict=True)]
    rounds = [[pool.submit(run_epoch).result() for pool in pools] for _ in range(ROUNDS)]
    for pool in pools:
        pool.shutdown()
    cells = []
    for index, label in enumerate([None, *others]):
        step = 1000 * statistics.median(turn[index][0] for turn in rounds) / workload.steps
        ratios = sorted(turn[index][0] / turn[0][0] for turn in rounds)
        cost = f"{step:.1f} ms ({firsts[index]:.1f} s, {rounds[-1][index][1]:.0f} MB)"
        spread = f"**{statistics.median(ratios):.2f}x** ({ratios[0]:.2f}-{ratios[-1]:.2f})"
        cells.append(f"{label}: {cost}: {spread}" if index else cost)
    print(f"|{name}|{cells[0]}|{'<br>'.join(cells[1:])}|", flush=True)


def race_all(rows, texts):
    """Races the rows whose name holds one of the texts, or all of them."""
    print("|Workload|Our step (first epoch, added peak memory)|Others, and their time over ours|")
    print("|-|-|-|", flush=True)
    for row in rows:
        if not texts or any(text in row[0] for text in texts):
            race(*row)
