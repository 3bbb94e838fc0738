"""Runs each model type in a process of its own, and prints how many cases got each verdict."""

import argparse
import collections
import faulthandler
import gc
import json
import os
import resource
import sys
import traceback
import warnings
from pathlib import Path

import torch
import transformers
import transformers.models.llama.modeling_llama  # once, rather than again in each process

from support import strict
from sweep import cases
from sweep.checks import FAILURES, Comparison, Verdict, Way

_UNBUILT = Path(__file__).with_name("unbuilt.txt")
_MOST_BYTES = 6 << 30


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="make sweep", description=__doc__)
    add = parser.add_argument
    add("types", nargs="*", metavar="TYPE[:CLASS]", help="the default is every model type")
    add("--ways", nargs="+", choices=[way.name.lower() for way in Way], help="the default is all")
    add("--jobs", type=int, default=1, help="how many types to run at once")
    add("--timeout", type=float, default=180, help="the seconds that one case may take")
    add("--out", type=Path, default=Path("build/sweep"), help="the folder for the details")
    arguments = parser.parse_args()
    known = list(transformers.CONFIG_MAPPING.keys())
    if unknown := {name.partition(":")[0] for name in arguments.types} - set(known):
        parser.error(f"transformers {transformers.__version__} has no type {sorted(unknown)}")
    arguments.types = arguments.types or known
    arguments.ways = [Way[name.upper()] for name in arguments.ways or Way.__members__]
    return arguments


def _records(name, arguments):
    """Yields what became of each case of a type."""
    model_type, _, class_name = name.partition(":")
    for case in cases.of_type(model_type):
        if class_name and str(case) != name:
            continue
        faulthandler.dump_traceback_later(arguments.timeout, exit=True)
        try:
            comparison = Comparison.of(case)
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            yield {"case": str(case), "unbuilt": cause, "detail": traceback.format_exc()}
            continue
        for way in arguments.ways:
            outcome = comparison.outcome(way, lambda count: ["cpu"] * count, strict.separate_cpus)
            about = {"case": str(case), "inputs": " ".join(comparison.batch), "way": way.value}
            yield about | vars(outcome) | {"verdict": outcome.verdict.value}


def _run_in_child(name, arguments):
    status = 1
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
        log = os.open(arguments.out / f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log, stream.fileno())
        faulthandler.enable()
        records = list(_records(name, arguments))
        (arguments.out / f"{name}.json").write_text(json.dumps(records, indent=1))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _run_all(arguments):
    """Yields each type's name and records, as its process ends."""
    waiting, running = collections.deque(arguments.types), {}
    while waiting or running:
        while waiting and len(running) < arguments.jobs:
            name = waiting.popleft()
            running[os.fork() or _run_in_child(name, arguments)] = name
        process, status = os.wait()
        name = running.pop(process)
        path = arguments.out / f"{name}.json"
        if status:
            detail = f"its process hung or died; see {arguments.out / name}.log"
            crash = {"way": Way.SPREAD.value, "verdict": Verdict.CRASHED.value, "detail": detail}
            path.write_text(json.dumps([{"case": name, **crash}]))
        yield name, json.loads(path.read_text())


def _expected_unbuilt():
    lines = _UNBUILT.read_text().splitlines()
    return dict(line.split(maxsplit=1) for line in lines if line and not line.startswith("#"))


def _failure(record, expected):
    """Says why a record fails the run, or returns None."""
    if "unbuilt" in record:
        is_expected = expected.keys() & {record["case"], record["case"].partition(":")[0]}
        return None if is_expected else f"{record['case']} was not built: {record['unbuilt']}"
    if Verdict(record["verdict"]) in FAILURES:
        cause = record["detail"].strip().splitlines()[-1][:200]
        return f"{record['case']}, {record['way']}: {record['verdict']}: {cause}"
    return None


def _print_summary(results, ways):
    records = [record for each in results.values() for record in each]
    unbuilt = [record for record in records if "unbuilt" in record]
    for record in unbuilt:
        print(f"not built: {record['case']}: {record['unbuilt']}")
    ran = sum(any("verdict" in record for record in each) for each in results.values())
    parts = sum(not each for each in results.values())
    print(
        f"\ntransformers {transformers.__version__}, {len(results)} model types: {ran} ran, "
        f"{len(results) - ran - parts} could not be built, and {parts} have no Auto class.\n"
        f"{len({record['case'] for record in records}) - len(unbuilt)} cases ran, "
        f"and {len(unbuilt)} could not be built.\n"
    )
    counts = collections.Counter((record.get("verdict"), record.get("way")) for record in records)
    print(f"{'':38}", *(f"{way.value:>17}" for way in ways))
    for verdict in Verdict:
        print(f"{verdict.value:38}", *(f"{counts[verdict.value, way.value]:17}" for way in ways))


def main():
    arguments, expected = _parse_arguments(), _expected_unbuilt()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    gc.freeze()  # or each process would walk, and so copy, all of PyTorch and transformers
    results, failures = {}, 0
    for name, records in _run_all(arguments):
        results[name] = records
        for failure in filter(None, (_failure(record, expected) for record in records)):
            failures += 1
            print(f"FAILED {failure}", flush=True)
    _print_summary(results, arguments.ways)
    print(f"\n{failures} failures. Each type's details are in {arguments.out}.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
