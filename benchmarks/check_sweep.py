"""Whether `onemesh check` passes correct scripts for many seeds, and names and cures each known fault.

It takes minutes, so the tests hold a sample. Each check is forked from this process, which has the imports.
The scripts in check_reports/ were written anew from the public reports that they link to.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import check_plants as plants

from onemesh.tools.check import preloading


def tell(name, good, result):
    findings, notes = ([one["kind"] for one in result[part]] for part in ("findings", "notes"))
    print(f"{name}: {'ok' if good else 'WRONG'}; {result['steps']} steps; findings {findings}; notes {notes}")
    if not good:
        print(result["report"], *result["findings"], *result["notes"], sep="\n")
    return good


def sweep(framework, seeds, faults):
    preloading.preload((plants.SCRIPTS / f"with_{framework}.py").read_text())
    planted = plants.PLANTS[framework]
    cases = [(f"seed {seed}", seed, [], None) for seed in range(seeds)]
    for name, plant in ((name, plant) for name, plant in planted.items() if name in (faults or [name])):
        cases.append((name, 0, [plant.changes], plant))
        cases += [(f"{name}, mended", 0, [plant.changes, plant.mend], plant)] * bool(plant.mend)
    for name, seed, changes, plant in cases:
        with tempfile.TemporaryDirectory() as top:
            plants.prepare(folder := Path(top), framework, *changes)
            _, result = plants.check(folder, seed)
            good = result["verdict"] == "same"
            if plant:
                mended = len(changes) > 1
                good = (
                    plants.is_cured(result, plant)
                    if mended
                    else plants.names(folder, result, framework, plant)
                )
        yield tell(f"{framework}, {name}", good, result)


def reports(only):
    for script in sorted(Path(__file__).parent.glob("check_reports/*.py")):
        if script.stem in (only or [script.stem]):
            preloading.preload(source := script.read_text())
            with tempfile.TemporaryDirectory() as top:
                _, result = plants.check(Path(top), script=script)
            expected = re.search(r"Expected: ([\w-]+)", source)[1]
            named = [one["kind"] for one in result["findings"] or result["notes"]]
            good = result["verdict"] == "same" if expected == "nothing" else expected in named
            yield tell(f"{script.stem}, expecting {expected}", good, result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*plants.FRAMEWORKS, "reports"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--faults", nargs="+", help="only these")
    options, results = parser.parse_args(), []
    for part in options.parts:
        results += (
            reports(options.faults) if part == "reports" else sweep(part, options.seeds, options.faults)
        )
    print(f"{sum(results)} of {len(results)} as expected")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
