"""Print the tables of docs/benchmarks.md: `python -m benchmarks [CASE ...]`."""

import argparse
import importlib
import sys
import time

from examples.local_ray import keep_ray_local

# Each module maps case names to functions in CASES. A function takes `quick` and returns a Table.
MODULES = ["spaces", "tianshou_pool", "rllib_pool", "training", "serving", "choosing", "returns", "learning"]
MODULES += ["players", "packed", "dependent", "memory", "command"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"MODULE or MODULE:CASE, of {MODULES}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes that only show that the cases run")
    args = parser.parse_args()

    keep_ray_local()
    import torch

    torch.set_num_threads(1)
    for wanted in args.cases or MODULES:
        module, _, case = wanted.partition(":")
        if module not in MODULES:
            parser.error(f"no benchmark module {module!r}; there are {MODULES}")
        cases = importlib.import_module(f"benchmarks.{module}").CASES
        if case and case not in cases:
            parser.error(f"no case {case!r} in {module}; there are {list(cases)}")
        for name in [case] if case else cases:
            began = time.perf_counter()
            print(cases[name](args.quick), end="\n\n", flush=True)
            print(f"{module}:{name} took {time.perf_counter() - began:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
