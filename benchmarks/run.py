"""Race `zoo train` against stock SB3, SBX and rl_games. docs/performance.md explains the method."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.contenders import Entry, Process, install_peers, peer, zoo
from benchmarks.workloads import WORKLOADS
from zoo.fast.native.library import Processor, library, machine_code

PARTS = ("compile", "speed", "memory", "solve")
LABELS = {"sb3": "SB3", "sbx": "SBX", "rl_games": "rl_games"}


def entries(work: str) -> list[Entry]:
    found = [zoo("zoo", work, "Clock", "--engine", "fast")] if work != "cheetah" else []
    if work in ("lunar", "cheetah"):
        found += [zoo("zoo on EnvPool", work, "Clock", "--engine", "fast", "--vec-env", "envpool")]
        found += [peer("envpool", work, "Clock", 2)]
    if work == "cheetah":
        return found + [peer("rl_games", work, "Clock", n, variant) for n in (1, 2) for variant in ("", "_compiled")]
    for n in (1, 2):
        torch_reference = zoo("sb3", work, "Clock", "--engine", "sb3", "--num-threads", str(n))
        found += [torch_reference if work == "dsac" else peer("sb3", work, "Clock", n), peer("sbx", work, "Clock", n)]
    return [*found, peer("gymnasium", work, "Clock", 1)]


def take_turn(process: Process, steps: int) -> dict[str, float]:
    time.sleep(0.05)  # the last contender's idle threads stop spinning
    process.run_to(steps)
    return process.report()


def race(work: str, rounds: int) -> dict[str, Any]:
    """Warm every entry up, keep each contender's fastest in a heat, then let those take turns."""
    workload = WORKLOADS[work]
    with ExitStack() as stack:
        processes = [stack.enter_context(closing(Process(entry))) for entry in entries(work)]
        for process in processes:
            process.run_to(workload.warm_up)
        for process in processes:
            process.report()
        heat = [take_turn(process, workload.warm_up + workload.turn)["rate"] for process in processes]
        ranked = sorted(zip(heat, processes, strict=True), key=lambda pair: pair[0])
        best = {process.entry.name: process for _, process in ranked}
        results: dict[str, Any] = {
            name: {"setting": process.entry.setting, "rates": []} for name, process in best.items()
        }
        for turn in range(2, rounds + 2):
            for name in sorted(best, reverse=turn % 2 == 1):
                report = take_turn(best[name], workload.warm_up + turn * workload.turn)
                results[name]["rates"].append(report["rate"])
                results[name]["megabytes"] = report["megabytes"]
        return results


def print_race(work: str, results: dict[str, Any]) -> None:
    for name, simulator in (("zoo", "gymnasium"), ("zoo on EnvPool", "envpool")):
        if name not in results:
            continue
        ours, workload = results[name], WORKLOADS[work]
        rate, bare = statistics.median(ours["rates"]), statistics.median(results[simulator]["rates"])
        title = f"{workload.algo}{'+her' * workload.her} {workload.env}, {name}"
        print(f"\n{title}: {rate:,.0f} steps/s, {ours['megabytes']:.0f} MB")
        cores = "one core" if simulator == "gymnasium" else "two cores"
        print(f"  {rate / bare:.1%} of the bare simulator's {bare:,.0f} steps/s on {cores}")
        for rival, label in LABELS.items():
            if theirs := results.get(rival):
                ratios = [mine / other for mine, other in zip(ours["rates"], theirs["rates"], strict=True)]
                print(
                    f"  {statistics.median(ratios):.2f}x {label} ({min(ratios):.2f} to {max(ratios):.2f}): "
                    f"{statistics.median(theirs['rates']):,.0f} steps/s with {theirs['setting']}; "
                    f"{ours['megabytes'] / theirs['megabytes']:.2f}x its {theirs['megabytes']:.0f} MB"
                )


def time_compilation() -> float:
    with tempfile.TemporaryDirectory() as empty:
        began = time.perf_counter()
        machine_code(Processor.host(), [Path(empty)])
        return time.perf_counter() - began


def print_memory_growth(work: str, steps: int) -> None:
    with closing(Process(zoo("zoo", work, "Clock", "-n", str(11 * steps)))) as process:
        short, long = (take_turn(process, goal)["megabytes"] for goal in (steps, 10 * steps))
    print(
        f"\n{WORKLOADS[work].env} peak memory: {short:.0f} MB after {steps:,} steps, {long:.0f} MB after ten times that"
    )


def print_time_to_solve(work: str, raced: dict[str, Any]) -> None:
    """Each peer gets the thread setting that was best in the race, if there was one."""
    contenders = [zoo("zoo", work, "UntilSolved")]
    if work == "lunar":
        contenders.append(zoo("zoo on EnvPool", work, "UntilSolved", "--vec-env", "envpool"))
    for name in ("sb3", "sbx"):
        contenders.append(peer(name, work, "UntilSolved", int(raced.get(name, {}).get("setting", "1")[0])))
    print(f"\n{WORKLOADS[work].env}, the whole command until solved")
    for entry in contenders:
        began = time.perf_counter()
        with closing(Process(entry)) as process:
            solved = process.report()
            process.report()
            outcome = f"{solved['steps']:,} steps" if solved else "not solved by the end of the run"
            print(f"  {LABELS.get(entry.name, entry.name)}: {time.perf_counter() - began:.0f} s, {outcome}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="the workloads to race")
    parser.add_argument("--rounds", type=int, choices=range(1, 41), default=5, metavar="N", help="timed turns for each")
    parser.add_argument("--solve", nargs="+", choices=("fetch", "lunar"), default=["fetch"], help="lunar is slow")
    parser.add_argument("--json", type=Path, help="also write every turn's rate to this file")
    args = parser.parse_args()
    if not find_spec("envpool"):
        parser.error("the benchmark needs EnvPool: pip install '.[envpool]'")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    install_peers()
    library()

    races: dict[str, Any] = {}
    if "compile" in args.parts:
        print(f"First-run compilation: {time_compilation():.1f} s")
    for work in args.rows if "speed" in args.parts else ():
        races[work] = race(work, args.rounds)
        print_race(work, races[work])
        if args.json:
            args.json.write_text(json.dumps(races, indent=1))
    if "memory" in args.parts:
        print_memory_growth("lunar", 32_768)
        print_memory_growth("fetch", 1500)
    for work in args.solve if "solve" in args.parts else ():
        print_time_to_solve(work, races.get(work, {}))


if __name__ == "__main__":
    main()
