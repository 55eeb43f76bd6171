"""Writes a spec as JSON, and reads it back."""

import json
from dataclasses import fields, replace
from typing import Any

from gymnasium import spaces

import rl_bridges.roles as roles
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.acting.pieces import env_tree
from rl_bridges.bridge.acting.ragged_actions import RaggedActionMap
from rl_bridges.bridge.masking.sources import MASKS, OBSERVATIONS
from rl_bridges.bridge.observing.frames import Frames
from rl_bridges.bridge.spec import Spec
from rl_bridges.export.space_json import described, space_from
from rl_bridges.export.value_json import Json, NotPlain, value_from_json, value_to_json
from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.bounds import Open
from rl_bridges.spaces.codec import Codec, all_bounds, has_views, leaving_open, registrations_of, root_of
from rl_bridges.spaces.formats import FORMAT, refuse_newer
from rl_bridges.spaces.registry import carrying
from rl_bridges.spaces.tree import is_ragged

SIDES = "observation", "action", MASKS
_NOT_PLAIN = "codec", "actions", "action_roles", "raw_frames", "encoder_kwargs", "state", "mask_functions"


def raw_codecs(spec: Spec) -> tuple[Codec, Codec, Codec | None]:
    """Gives a codec for each of SIDES, which takes the env's own values."""
    actions, masks = spec.actions, spec.outside.space[MASKS] if spec.outside else None  # type: ignore[index]
    return (
        spec.raw_codec if spec.raw_frames is None else Codec(spec.raw_frames),
        actions.decoder.codec if actions.decoder else Codec(env_tree(actions).space),
        Codec(masks, leaving_open(masks)) if masks is not None else None,
    )


def spec_to_json(spec: Spec) -> Json:
    """Leaves out a critic's state and the masks' functions. A class among the keywords is only named."""
    with carrying(registrations_of(spec.codec)):
        bounds = all_bounds(spec.codec.space, spec.codec.max_len)
    conversions = {
        "format": FORMAT,
        **{
            one.name: value_to_json(getattr(spec, one.name))
            for one in fields(spec)
            if one.name not in _NOT_PLAIN
        },
        **_bounds_to_json(bounds),
        "roles": _roles_to_json(spec.codec.roles),
        "action_roles": _roles_to_json(spec.action_roles),
        "action_map": {"as_vectors": spec.actions.as_vectors, "clip": spec.actions.clip},
        "converts_frames": spec.raw_frames is not None,
        "encoder_kwargs": {name: _keyword_to_json(value) for name, value in spec.encoder_kwargs.items()},
    }
    sides = {
        side: codec and codec_to_json(codec) for side, codec in zip(SIDES, raw_codecs(spec), strict=True)
    }
    return sides | {"conversions": conversions}


def spec_from_json(description: Json) -> Spec:
    one = description["conversions"]
    refuse_newer(one["format"], "spec")
    sides: list[Any] = [codec_from_json(description[side]) for side in SIDES]
    observations, actions, masks = sides
    space = Frames(observations.space).space if one["converts_frames"] else observations.space
    space = spaces.Dict({MASKS: masks.space, OBSERVATIONS: space}) if masks else space
    decoder = ActionDecoder(actions) if is_ragged(actions.space) else None
    keywords = one["encoder_kwargs"].items()
    spec = Spec(
        Codec(space, _bounds_from_json(one), observations.overflow, roles=_roles_from_json(one["roles"])),
        actions=ActionMap(actions.space, decoder, **one["action_map"]),
        action_roles=_roles_from_json(one["action_roles"]),
        raw_frames=observations.space if one["converts_frames"] else None,
        encoder_kwargs={name: value_from_json(own["value"]) for name, own in keywords if "value" in own},
        **{
            field.name: value_from_json(one[field.name])
            for field in fields(Spec)
            if field.name not in _NOT_PLAIN and field.name in one
        },
    )
    if spec.packed and spec.plan and (routes := spec.packed_plan.routes):
        return replace(spec, actions=RaggedActionMap(spec.actions, routes))
    return spec


def codec_to_json(codec: Codec) -> Json:
    with carrying(registrations_of(codec)):
        bounds, space = all_bounds(codec.space, codec.max_len), described(root_of(codec))
        one = {"space": space, **_bounds_to_json(bounds), "overflow": codec.overflow}
        one |= {"roles": _roles_to_json(codec.roles)} if has_views(codec) else {}
        codec_from_json(json.loads(json.dumps(one)))  # so that a fault shows now, and not when serving
    return one


def codec_from_json(one: Json | None) -> Codec | None:
    if one is None:
        return None
    own_roles = _roles_from_json(one.get("roles", []))
    return Codec(space_from(one["space"]), _bounds_from_json(one), one["overflow"], roles=own_roles)


def _bounds_to_json(bounds: dict[str, int]) -> Json:
    """A list without a bound has null, and apart from that the slots that the action's plan counts on."""
    slots = {path: int(n) for path, n in bounds.items() if isinstance(n, Open)}
    return {"max_len": bounds | dict.fromkeys(slots)} | ({"slots": slots} if slots else {})


def _bounds_from_json(one: Json) -> dict[str, int]:
    return one["max_len"] | {path: Open(n) for path, n in one.get("slots", {}).items()}


def _roles_to_json(by_path: Any) -> list[Json]:
    return [
        {
            "path": path,
            "role": type(role).__name__,
            **{one.name: value_to_json(getattr(role, one.name)) for one in fields(role)},
        }
        for path, role in by_path.items()
    ]


def _roles_from_json(stored: list[Json]) -> dict[str, roles.Role]:
    found = {}
    for one in stored:
        arguments = {
            name: value_from_json(value) for name, value in one.items() if name not in ("path", "role")
        }
        found[one["path"]] = getattr(roles, one["role"])(*arguments.pop("paths", ()), **arguments)
    return found


def _keyword_to_json(value: Any) -> Json:
    try:
        return {"value": value_to_json(value)}
    except NotPlain:
        return {"named": getattr(value, "__name__", type(value).__name__)}
