"""Converts the states of old specs, bridges, settings, envs and collectors."""

import dataclasses
import sys
from dataclasses import dataclass, field
from typing import Any

from gymnasium import Space

from rl_bridges._pickles import load_without_missing
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.masking.forms import TABLE
from rl_bridges.bridge.notes import NOTE, note_on
from rl_bridges.bridge.settings import Settings
from rl_bridges.bridge.spec import POOL, WRAPPER, Spec, spec_of
from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.codec import Codec
from rl_bridges.spaces.formats import FORMAT
from rl_bridges.spaces.registry import pack

State = dict[str, Any]


class OldObject:
    """Holds only the attributes of an object that today's code makes anew."""

    def __new__(cls, *args: Any) -> "OldObject":
        return super().__new__(cls)


@dataclass
class Choices:
    """Holds what an old run did without being told, as explicit settings."""

    by_codec: dict[str, State] = field(default_factory=dict)
    """It has the changes to each spec, under the `repr` of its codec."""
    layout: str | None = None
    roles: State = field(default_factory=dict)
    """Format 2 ignored a list whose items held a mask, unless the action followed that list."""
    has_masks: bool = False
    normalize: bool = False
    """Format 1 did not note it in the spec."""

    def keywords(self) -> State:
        keywords: State = {}
        for changes in self.by_codec.values():
            merged = keywords.get("encoder_kwargs", {}) | changes.get("encoder_kwargs", {})
            keywords |= changes | ({"encoder_kwargs": merged} if merged else {})
        return keywords | {name: value for name in ("layout", "roles") if (value := getattr(self, name))}


def _action_map(env_space: Any, *others: Any) -> ActionMap:
    """A map of a pool's space changed nothing, and left the work to the one in that space's note."""
    return note_on(env_space) or ActionMap(env_space, *others)


def _blank_config(cls: type) -> Any:
    stored = sys.modules["rllib_ext.stored"]  # the name of this function has brought it in
    return stored.blank_config(cls, stored.KeepsSpaces)


FUNCTIONS = {"ActionMap": _action_map, "restore_config": _blank_config}


def converted(instance: Any, state: State, choices: Choices) -> State:
    """Gives the state that today's class of this instance takes."""
    names = {
        cls.__name__ for cls in type(instance).__mro__ if cls.__module__.startswith(("rl", "tianshou_ext"))
    }
    if isinstance(instance, Space):
        return _space(state)
    if state.get("format") == FORMAT:
        return state
    if isinstance(instance, Spec):
        return _spec(state, choices).__getstate__()
    if isinstance(instance, Bridge):
        return _bridge(state)
    if isinstance(instance, Settings):
        return _settings(instance, state, choices)
    if "BatchedCollector" in names:
        return _collector(state)
    if "SpacesVectorEnv" in names and isinstance(referee := state["_referee"], OldObject):
        return state | {"_referee": (vars(referee)["_legal"], vars(referee)["_is_running"])}
    if "SpaceNet" in names:
        return {"stack_num": 1, "_first_steps_in_a_row": 0, "_warnings": (), "_is_lone_list": False} | state
    if "TorchSpaceEncoder" in names:
        return {"_takes_frames": False} | state
    if names and isinstance(state.get("encoding"), Spec):
        return {("spec" if name == "encoding" else name): value for name, value in state.items()}
    return {name: value for name, value in state.items() if name != "_encoding"} if names else state


def _space(state: State) -> State:
    state = {name: value for name, value in state.items() if not isinstance(value, OldObject)}
    if frames := state.pop("rl_bridges_frames", None):
        state.setdefault(NOTE, Spec(Codec(frames.space), False, raw_frames=frames.raw_space, made_by=POOL))
    if wrapper := state.pop("rl_bridges_wrapper", None):
        state.setdefault(NOTE, dataclasses.replace(wrapper, made_by=WRAPPER))
    if isinstance(state.get(NOTE), ActionDecoder):
        state[NOTE] = ActionMap(None, state[NOTE])
    return state


def _spec(state: State, choices: Choices) -> Spec:
    codec, plan, outside = state["codec"], state.get("plan"), state.get("outside")
    pool = spec_of(outside.raw_space if outside else codec.space, POOL)
    fields: State = {name: state[name] for name in ("validate", "encoder", "encoder_kwargs") if name in state}
    fields["normalize"] = state.get("normalize", choices.normalize)
    if plan:
        fields |= {"actions": plan.actions, "action_roles": plan.roles, "masks": masks_as_tables(plan)}
    changes = choices.by_codec.get(repr(codec), {})
    keywords = dict(fields.get("encoder_kwargs", {})) | changes.get("encoder_kwargs", {})
    return Spec(
        codec,
        state["flat"],
        sources=tuple(map(str, outside.sources)) if outside else (),
        raw_frames=pool.raw_frames if pool else None,
        **fields | changes | {"encoder_kwargs": keywords},
    )


def masks_as_tables(plan: Any) -> dict[str, str]:
    """In format 2, no component's score depended on another's under a joint mask."""
    return {path: f"{place}:{TABLE}" for path, place in plan.mask_paths.items()}


def _bridge(state: State) -> State:
    recipe, statistics = state["recipe"], state["statistics"]
    spec = dataclasses.replace(
        recipe["encoding"],
        actions=recipe["actions"],
        raw_frames=recipe["frames"] and recipe["frames"].raw_space,
        normalize=bool(statistics),
        exact=statistics["exact"] if statistics else (),
        scale_actions=recipe["scale"],
        clip_actions=recipe["clip"],
    )
    return {"format": FORMAT, "spec": spec, "statistics": statistics, "wrappers": {}}


def _settings(instance: Any, state: State, choices: Choices) -> State:
    packed = state["registrations"]
    if isinstance(packed, bytes):  # format 1 pickled them all together
        packed = pack(load_without_missing(packed))
    keywords = choices.keywords()
    if "encoder_kwargs" in keywords:
        keywords["encoder_kwargs"] = dict(state["encoder_kwargs"] or {}) | keywords["encoder_kwargs"]
    if "roles" in keywords:
        keywords["roles"] = keywords["roles"] | dict(state.get("roles") or {})
    # A mask was followed only on request, or for a module of the user's that failed without it.
    if state.get("action_mask") is None and not (
        choices.has_masks or any(state.get("needs_a_dict", {}).values())
    ):
        keywords["action_mask"] = False
    explicit = {"format": FORMAT, "registrations": packed, "shift": False, "is_strict": False}
    return vars(type(instance)()) | state | keywords | explicit


def _collector(state: State) -> State:
    state = dict(state)
    source, progress = vars(state.pop("_source")), state.pop("_progress")
    goes_on = progress and "adapter" not in source  # a copy of a pool starts again from its seeds
    lanes = [(lane.ids, lane.obs, lane.info, lane.hidden) for lane in progress.lanes] if goes_on else []
    place = progress and (lanes, progress.needs_reset or not goes_on)
    return {"format": FORMAT, "attributes": state, "place": place, "source": source if goes_on else {}}
