"""Makes specs from the settings and the env. Both frameworks and the doctor begin here."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from rl_bridges.bridge.acting.action_map import ActionMap, action_map_of
from rl_bridges.bridge.acting.pieces import env_tree, items_named, lies_within
from rl_bridges.bridge.acting.ragged_actions import RaggedActionMap
from rl_bridges.bridge.acting.room import slots_for
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.masking.ambiguity import require_one_meaning
from rl_bridges.bridge.masking.forms import TABLE
from rl_bridges.bridge.masking.packed_plan import PackedPlan
from rl_bridges.bridge.masking.sources import (
    USUAL_KEYS,
    USUAL_METHODS,
    ActionMask,
    Probe,
    Source,
    functions_of,
    sources_in,
    usual_source,
)
from rl_bridges.bridge.masking.wiring import beside_previous, checked_action_roles, has_choices, wire
from rl_bridges.bridge.moving import with_bounds
from rl_bridges.bridge.notes import note_on
from rl_bridges.bridge.observing.layouts import warn_if_bloated
from rl_bridges.bridge.observing.places import places_in
from rl_bridges.bridge.settings import Settings
from rl_bridges.bridge.spec import POOL, Spec, spec_of
from rl_bridges.roles import Given, PerItem, Role
from rl_bridges.spaces.actions import decoders_for
from rl_bridges.spaces.bounds import MaxLen
from rl_bridges.spaces.codec import (
    Codec,
    all_bounds,
    codecs_for,
    open_paths,
    plan_of,
    require_bounds,
    root_of,
)
from rl_bridges.spaces.errors import SpaceError


class Agent(NamedTuple):
    """Holds what the builder needs to know of an env, or of one of its agents."""

    observation_space: Space
    action_space: Space
    probe: Probe | None = None
    state: tuple[Space, ...] = ()
    """Only a critic reads these parts."""


def spec_for(settings: Settings, agent: Agent) -> Spec:
    return specs_for(settings, {None: agent})[None]


def specs_for(settings: Settings, agents: Mapping[Any, Agent], complete: bool = True) -> dict[Any, Spec]:
    """A bound, a mask or a role applies to the agents it fits. If they are `complete`, it must fit one."""
    pools = {name: spec_of(one.observation_space, POOL) for name, one in agents.items()}
    if settings.previous and list(agents) != [None]:
        raise SpaceError("previous=True is for one agent. In a game, let the env observe its last moves.")
    if settings.previous and any(getattr(pool, "raw_frames", None) for pool in pools.values()):
        raise SpaceError(
            "previous=True cannot be used with a pool whose observation is one array of integers."
        )
    observed = {
        name: pool.codec.space if (pool := pools[name]) else one.observation_space
        for name, one in agents.items()
    }
    codecs = codecs_for(
        observed,
        settings.max_len,
        settings.overflow,
        complete=complete,
        roles=settings.roles,
        allow_open=True,
    )
    wanted = checked_action_roles(settings.action_roles)
    roles = {
        name: _roles_that_fit(wanted, codec, agents[name].action_space) for name, codec in codecs.items()
    }
    roles = {name: own | _strays(wanted, roles, complete) for name, own in roles.items()}
    states = {name: _state_codecs(settings, one.state) for name, one in agents.items()}
    packed = {
        name: _is_packed(settings.for_agent(name), one.action_space, codecs[name], *states[name])
        for name, one in agents.items()
    }
    for name in filter(packed.get, agents):
        space = action_map_of(own).env_space if note_on(own := agents[name].action_space) else own
        codecs[name] = with_bounds(codecs[name], slots_for(codecs[name], space, roles[name]))
    actions = _action_maps(
        settings, {name: one.action_space for name, one in agents.items()}, complete, codecs, roles
    )
    specs = {}
    with _offering_no_mask(settings.action_mask):
        for name, sources in _sources(settings.action_mask, agents, codecs, actions, complete).items():
            if not settings.is_strict:
                sources = {path: one._replace(reading=one.reading or TABLE) for path, one in sources.items()}
            settings.check_rules(actions[name], sources, roles[name])
            if settings.previous:
                codecs[name], roles[name], sources = beside_previous(
                    codecs[name], actions[name], roles[name], sources
                )
            codec, plan, outside = wire(codecs[name], actions[name], roles[name], sources, agents[name].probe)
            if plan and settings.is_strict:
                require_one_meaning(plan, sources)
            state, flat = states[name], False
            if packed[name] and plan:
                actions[name] = _packed_actions(settings, plan)
            elif not packed[name] and (
                flat := bool(state) or settings.for_agent(name).is_flat(codec, actions[name], bool(sources))
            ):
                warn_if_bloated(codec)
            specs[name] = Spec(
                codec,
                flat,
                actions[name],
                validate=bool(settings.validate),
                normalize=bool(settings.normalize),
                exact=settings.exact_keys(codec),
                shift=settings.may_shift() and not settings.exact_keys(codec),
                action_roles=plan.roles if plan else {},
                masks=plan.mask_paths if plan else {},
                sources=tuple(one.stored for one in outside.sources) if outside else (),
                mask_functions=functions_of(sources.values()),
                raw_frames=getattr(pools[name], "raw_frames", None),
                encoder=settings.encoder,
                encoder_kwargs=settings.encoder_kwargs or {},
                state=state,
                packed=packed[name],
                previous=bool(settings.previous),
            )
    return specs


def _is_packed(settings: Settings, action_space: Space, *codecs: Codec) -> bool:
    """A bound is how a user asks for rectangles, so a large one is no reason for "auto" to pack."""
    if reader := settings.reader_of_rectangles():
        for codec in codecs:
            require_bounds(codec, reader)
        if settings.layout == "packed":
            raise SpaceError(f'{reader} arrays of one shape. Leave out layout="packed", and pass max_len.')
        return False
    return (
        settings.layout == "packed"
        or any(map(open_paths, codecs))
        or settings.prefers_packed(codecs[0], action_space)
    )


def _packed_actions(settings: Settings, plan: ActionPlan) -> ActionMap:
    packed = PackedPlan(plan)
    if packed.routes:
        settings.check_packed_actions(actions := RaggedActionMap(plan.actions.slotted, packed.routes))
        return actions
    if any(items.is_open and items.slots == 1 for items in packed.fixed.items):
        require_bounds(plan.codec, "Beside a mask that is joint or lies end to end, PerItem needs")
    return plan.actions


def _state_codecs(settings: Settings, parts: tuple[Space, ...]) -> tuple[Codec, ...]:
    if not parts:
        return ()
    settings.check_critic_state()
    codecs = codecs_for(
        dict(enumerate(parts)), settings.max_len, settings.overflow, complete=False, allow_open=True
    )
    return tuple(codecs.values())


def _action_maps(
    settings: Settings,
    action_spaces: Mapping[Any, Space],
    complete: bool,
    codecs: Mapping[Any, Codec],
    roles: Mapping[Any, Mapping[str, Role]],
) -> dict[Any, ActionMap]:
    """A space that a map offers already, as a pool's does, keeps that map."""
    raw = {name: space for name, space in action_spaces.items() if not note_on(space)}
    per_item = [name for name in raw if any(isinstance(role, PerItem) for role in roles[name].values())]
    others = {name: space for name, space in raw.items() if name not in per_item}
    decoders = decoders_for(others, settings.action_max_len, complete and not per_item)
    for name in per_item:
        bounds = _action_bounds(raw[name], settings.action_max_len, codecs[name], roles[name])
        decoders |= decoders_for({name: raw[name]}, bounds, complete and len(raw) == 1)
    return {
        name: note_on(space) or ActionMap(space, decoders.get(name), **settings.action_options())
        for name, space in action_spaces.items()
    }


def _sources(
    action_mask: ActionMask,
    agents: Mapping[Any, Agent],
    codecs: Mapping[Any, Codec],
    actions: Mapping[Any, ActionMap],
    complete: bool,
) -> dict[Any, dict[str, Source]]:
    sources = {
        name: _found_sources(action_mask, codecs[name], actions[name], agents[name].probe) for name in agents
    }
    if len(agents) > 1 or not complete:
        fitting = {name: _sources_that_fit(sources[name], codecs[name], actions[name]) for name in agents}
        strays = _strays(sources_in(action_mask), fitting, complete)
        sources = {name: own | strays for name, own in fitting.items()}
    if action_mask is True and complete and not any(sources.values()):
        raise _no_mask_found()
    return sources


def _action_bounds(space: Space, action_max_len: MaxLen, codec: Codec, roles: Mapping[str, Role]) -> MaxLen:
    """Gives `action_max_len`, in which a list with one action for each item has the items' bound."""
    per_item = {path: role for path, role in roles.items() if isinstance(role, PerItem)}
    if not per_item:
        return action_max_len
    if codec.overflow == "truncate":
        raise SpaceError('PerItem cannot act for the items that overflow="truncate" drops. Raise max_len.')
    given = all_bounds(space, action_max_len)
    entries = dict(given) if isinstance(action_max_len, int) else {}
    for path in given:
        for outer, role in per_item.items():
            if "*" not in path and lies_within(path, outer):
                entries[path] = items_named(role, plan_of(codec), "action_roles").slots
    return entries | (dict(action_max_len) if isinstance(action_max_len, Mapping) else {})


def _found_sources(
    action_mask: ActionMask, codec: Codec, actions: ActionMap, probe: Probe | None
) -> dict[str, Source]:
    """Gives an empty dict if True or None finds nothing."""
    if action_mask is not True and not (action_mask is None and has_choices(actions)):
        return sources_in(action_mask)
    source = usual_source(root_of(codec), probe)
    return {"": source} if source else {}


@contextmanager
def _offering_no_mask(action_mask: ActionMask) -> Iterator[None]:
    """Tells whoever named no mask how to do without the one that was found."""
    try:
        yield
    except SpaceError as error:
        if action_mask is None and "mask" in str(error):
            error.add_note("A mask under a usual name is followed. To ignore it, pass action_mask=False.")
        raise


def _no_mask_found() -> SpaceError:
    return SpaceError(
        f"action_mask=True found no mask: none of {list(USUAL_KEYS)} in the observation or the first info, "
        f'and no method among {list(USUAL_METHODS)}. Name it, as "obs.PATH", "info.KEY" or "env.METHOD".'
    )


def _roles_that_fit(roles: Mapping[str, Any], codec: Codec, actions: Space) -> dict[str, Role]:
    """Given names nothing in the observation. It fits where the action has the parts that it names."""
    space = action_map_of(actions).env_space if note_on(actions) else actions
    return {
        path: role
        for path, role in roles.items()
        if (
            all(_has_part(space, one) for one in (path, *role.paths))
            if isinstance(role, Given)
            else plan_of(codec).target_of(role.name)
        )
    }


def _has_part(space: Any, path: str) -> bool:
    """Looks only at the first step, since the plan explains any other mistake."""
    key = path.partition(".")[0]
    if isinstance(space, spaces.Dict):
        return key in map(str, space)
    return key.isdecimal() and not isinstance(space, spaces.Discrete)


def _sources_that_fit(sources: dict[str, Source], codec: Codec, actions: ActionMap) -> dict[str, Source]:
    observed, parts = places_in(root_of(codec)), places_in(env_tree(actions))
    return {
        path: source
        for path, source in sources.items()
        if (source.kind != "obs" or source.name in observed)
        and any(lies_within(path, part) for part in parts if part or not path or len(parts) == 1)
        and has_choices(actions)
    }


def _strays(wanted: Mapping[str, Any], by_agent: Mapping[Any, Mapping[str, Any]], must_fit: bool) -> Any:
    """Gives the entries that fit no agent. Any agent's plan refuses them, and says why."""
    return {k: v for k, v in wanted.items() if must_fit and all(k not in own for own in by_agent.values())}
