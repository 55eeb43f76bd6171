"""Begins a run or takes one up again. A command that is refused changes nothing on the disk."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from rl_bridges.tasks.named import as_usage_errors
from rl_bridges.training.display import described
from rl_bridges.training.folder import RunFolder
from rl_bridges.training.judge import Judge
from rl_bridges.training.request import request_from
from rl_bridges.training.run import Progress, Run
from rl_bridges.training.trainer import Machines, trainer_class


@contextmanager
def opened_run(options: argparse.Namespace) -> Iterator[Run]:
    folder, saved = RunFolder(options.out), None
    with ExitStack() as stack:
        with as_usage_errors():
            if not options.resume:
                folder.require_unused()
            request = request_from(
                vars(options), dict(options.set), folder.read_settings() if options.resume else {}
            )
            values, cls = dict(request.values), trainer_class(request.values["framework"])
            if options.resume:
                stack.enter_context(folder.locked())
                if saved := folder.progress_in(folder.checkpoint):
                    request.require_fitting(saved.pop("settings"))
            progress = Progress(values, **saved or {})
            print(described(request, progress.steps), flush=True)
            # A resumed run must not play its first episodes again.
            seed = int(np.random.SeedSequence([values["seed"], progress.steps]).generate_state(1)[0] % 2**29)
            machines = Machines(options.device, options.runners, options.address)
            trainer = cls(
                request.plan, seed, machines, values["threads"], folder.checkpoint if saved else None
            )
            stack.enter_context(closing(trainer))
            judge = Judge(request.plan, values["eval_episodes"], values.get("eval_max_steps", 0))
            stack.enter_context(closing(judge))
        if not options.resume:
            stack.enter_context(folder.locked())
            folder.require_unused()
        folder.write_settings(values)
        yield Run(request, folder, trainer, judge, progress)
