"""Shows a run: what it will do, its progress, and its curve."""

import io
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from rl_bridges.bridge.masking.sources import OBSERVATIONS
from rl_bridges.bridge.spec import Spec
from rl_bridges.export.disk import replacing_file
from rl_bridges.spaces.codec import plan_of
from rl_bridges.spaces.errors import brief_space
from rl_bridges.spaces.plan import Network
from rl_bridges.training.request import Request


def described(request: Request, steps_done: int) -> str:
    plan, values, rows = request.plan, request.values, []
    budget = f"{values['steps']:,} steps" if values["steps"] else f"{values['minutes']:g} min"
    start = f", from step {steps_done:,}" * bool(steps_done)
    lines = [f"{title_of(values)} in {values['framework']}, for {budget}{start}"]
    for group, spec in plan.specs.items():
        rows += [("policy", group)] * (len(plan.specs) > 1) + _rows_for(spec, plan.settings["normalize"])
    rows += [(name, json.dumps(value)) for name, value in request.settings.items()]
    width = max(len(name) for name, _ in rows)
    lines += [f"  {name:{width}}  {text}" for name, text in rows]
    if plan.task.is_vector:
        lines.append("One sub-env of each vector env learns. A function that builds one env trains faster.")
    return "\n".join(lines)


def title_of(values: Mapping[str, Any]) -> str:
    return f"{values['algorithm'].upper()} on {values['target'].rpartition(os.sep)[2]}"


def _rows_for(spec: Spec, normalize: bool) -> list[tuple[str, str]]:
    def raw(path: str) -> str:
        return path.removeprefix(OBSERVATIONS).removeprefix(".") if spec.sources else path

    measured, rows = {raw(one.path) for one in replace(spec, normalize=normalize).normalised}, []
    for part in plan_of(spec.raw_codec).descendants():
        is_standardised = part.path in measured and part.network is not Network.GRID
        if part.network is not Network.FIELDS:
            name = f"obs.{part.path}".removesuffix(".")
            rows.append((name, "standardised" if is_standardised else part.network.value))
    rows += [("action", brief_space(spec.actions.env_space))]
    rows += [(f"action.{path}".removesuffix("."), repr(role)) for path, role in spec.action_roles.items()]
    within = [
        f"obs.{raw(path)}"
        for path in spec.masks.values()
        if path.startswith(OBSERVATIONS) or not spec.sources
    ]
    outside = map(str, spec.outside.sources if spec.outside else ())
    return [*rows, ("mask", ", ".join([*within, *outside]) or "none")]


def draw_curve(
    file: Path, title: str, history: list[dict[str, Any]], random: float, shows_training: bool
) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"title": title, "xlabel": "env steps", "ylabel": "return"})
    steps, mean, low, high, training = (
        np.array([one[key] for one in history], float) for key in ("steps", "mean", "low", "high", "training")
    )
    axes.plot(steps, mean, marker="o", markersize=3, label="greedy, with its 95% interval")
    axes.fill_between(steps, low, high, alpha=0.2)
    if shows_training:
        axes.plot(steps, training, linewidth=1, label="while training")
    axes.axhline(random, color="grey", linestyle="--", label="legal random play")
    axes.legend()
    figure.savefig(picture := io.BytesIO(), format="png")
    with replacing_file(file) as draft:
        draft.write(picture.getvalue())
