"""Fetches an env's observation space from a child process, and draws it as a tree."""

from collections.abc import Iterator
from typing import Any

import cloudpickle
import gymnasium as gym

from rl_bridges.doctor.inspection import spaces_of
from rl_bridges.doctor.player import Player, Script
from rl_bridges.doctor.targets import TargetError
from rl_bridges.doctor.worker import Channel
from rl_bridges.spaces.codec import Codec
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.converted import UnknownNode
from rl_bridges.spaces.tree import compile_space

Row = dict[str, Any]


def send_space(channel: Channel, source: Any) -> None:
    channel.send("answer", cloudpickle.dumps(_observation_space(channel, source)))


def send_parts(channel: Channel, source: Any, max_len: int | dict[str, int] | None) -> None:
    """Answer with a row for each part and, if the parts have no offsets, the reason."""
    space = _observation_space(channel, source)
    try:
        channel.send("answer", ([part._asdict() for part in Codec(space, max_len).describe()], ""))
    except SpaceError as error:
        root = compile_space(space)
        if not any(isinstance(node, UnknownNode) for node in root.descendants()):
            raise TargetError(
                f"{error}\nHere, max_len is --max-len N, or --max-len PATH=N for each part."
            ) from None
        channel.send("answer", (list(_rows_without_layout(root, 0, "obs", "")), str(error)))


def as_tree(parts: list[Row]) -> str:
    table = [("part", "offset", "size", "space")]
    for part in parts:
        offset, size = ("-" if part[key] is None else str(part[key]) for key in ("offset", "size"))
        table.append(("  " * part["depth"] + part["name"], offset, size, part["summary"]))
    widths = [max(len(row[column]) for row in table) for column in range(3)]
    return "\n".join(
        f"{name:{widths[0]}}  {offset:>{widths[1]}}  {size:>{widths[2]}}  {summary}"
        for name, offset, size, summary in table
    )


def _observation_space(channel: Channel, source: Any) -> gym.Space:
    if isinstance(source, gym.Space):
        return source
    player = Player(source, Script(0, 0), channel.begin)
    space = spaces_of(player.env)["obs"]
    player.close()
    return space


def _rows_without_layout(node: Node, depth: int, name: str, path: str) -> Iterator[Row]:
    children = node.children()
    summary = (
        type(node.space).__name__
        if children or node.space.shape is None
        else " ".join(repr(node.space).split())
    )
    yield {"depth": depth, "name": name, "path": path, "summary": summary, "offset": None, "size": None}
    for step, child in children:
        yield from _rows_without_layout(child, depth + 1, step or "(encoded)", path + step)
