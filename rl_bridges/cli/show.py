"""Prints an env's observation space as a tree, with its networks and any flat layout."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from rl_bridges.bridge.settings import Settings
from rl_bridges.cli.suggestions import suggested_roles
from rl_bridges.cli.target import ask_child, named_keywords, space_and_first_observation
from rl_bridges.doctor.sandbox.named_env import NamedKeywords
from rl_bridges.doctor.sandbox.worker import Channel
from rl_bridges.spaces.bounds import MaxLen
from rl_bridges.spaces.codec import Codec, codecs_for, open_paths, plan_of, root_of
from rl_bridges.spaces.errors import SpaceError, brief_space
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.converted import UnknownNode
from rl_bridges.spaces.plan import Network
from rl_bridges.spaces.tree import compile_space
from rl_bridges.tasks.named import UsageError

Row = dict[str, Any]


def run(options: argparse.Namespace) -> None:
    bounds = dict(options.max_len)
    if None in bounds and len(bounds) > 1:
        raise UsageError("Give --max-len either one number, or PATH=N for each unbounded part")
    max_len = bounds.get(None, bounds or None)
    parts, note = ask_child(options.target, options.timeout, _send_parts, max_len, named_keywords(options))
    print(json.dumps(parts, indent=2) if options.json else _as_tree(parts))
    if note:
        print(f"No flat layout. {note}", file=sys.stderr)
    elif not options.json:
        print(f"\n{_as_networks(parts)}")


def _send_parts(channel: Channel, source: Any, max_len: MaxLen, keywords: NamedKeywords | None) -> None:
    """Answers with a row for each part and, if the parts have no offsets, the reason."""
    space, first = space_and_first_observation(channel, source)
    settings = keywords.load_in_worker() if keywords else Settings()
    try:
        codecs = codecs_for({"": space}, max_len or settings.max_len, roles=settings.roles, allow_open=True)
        channel.send("answer", (_rows(codecs[""], first), ""))
    except SpaceError as error:
        root = compile_space(space)
        if not any(isinstance(node, UnknownNode) for node in root.descendants()):
            advice = "\nHere, max_len is --max-len N, or --max-len PATH=N for each part."
            raise UsageError(f"{error}{advice * bool(max_len)}") from None
        channel.send("answer", (list(_rows_without_layout(root, 0, "obs", "")), str(error)))


def _as_tree(parts: list[Row]) -> str:
    if parts[0]["size"] is None:
        names = ["part", *("  " * part["depth"] + part["name"] for part in parts)]
        summaries, width = ["space", *(part["summary"] for part in parts)], max(map(len, names))
        return "\n".join(f"{name:{width}}  {text}" for name, text in zip(names, summaries, strict=True))
    table = [("part", "offset", "size", "space")]
    for part in parts:
        name = "  " * part["depth"] + part["name"]
        table.append((name, str(part["offset"]), str(part["size"]), part["summary"]))
    widths = [max(len(row[column]) for row in table) for column in range(3)]
    return "\n".join(
        f"{name:{widths[0]}}  {offset:>{widths[1]}}  {size:>{widths[2]}}  {summary}"
        for name, offset, size, summary in table
    )


def _as_networks(parts: list[Row]) -> str:
    """Lists the network that reads each part, by dotted path, and the roles that might fit."""
    read = [part for part in parts if part.get("network") not in (None, Network.FIELDS.value)]
    table = [("path", "network"), *((part["dotted_path"] or '""', part["network"]) for part in read)]
    width = max(len(path) for path, _ in table)
    lines = [f"{path:{width}}  {network}" for path, network in table]
    if roles := parts[0].get("suggested_roles"):
        lines += ["", "Judging by shapes and names, these roles from rl_bridges.roles may fit:", "roles={"]
        lines += [*(f"    {key!r}: {role}," for key, role in roles.items()), "}"]
    return "\n".join(lines)


def _rows(codec: Codec, first: Any) -> list[Row]:
    plans = {id(plan.node): plan for plan in plan_of(codec).descendants()}
    rows = [part._asdict() for part in codec.describe()]
    for row, node in zip(rows, root_of(codec).descendants(), strict=True):
        plan = plans.get(id(node))
        if open_paths(codec):  # such a space is packed
            row |= {"offset": None, "size": None}
        row |= {"dotted_path": plan and plan.path, "network": plan and plan.network.value}
    suggested = {} if codec.roles else suggested_roles(plan_of(codec), first)
    rows[0]["suggested_roles"] = {key: repr(role) for key, role in suggested.items()}
    return rows


def _rows_without_layout(node: Node, depth: int, name: str, path: str) -> Iterator[Row]:
    children = node.children()
    summary = type(node.space).__name__ if children or node.space.shape is None else brief_space(node.space)
    yield {"depth": depth, "name": name, "path": path, "summary": summary, "offset": None, "size": None}
    for step, child in children:
        yield from _rows_without_layout(child, depth + 1, step or "(encoded)", path + step)
