"""Defines Tianshou's algorithms, with networks that fit the envs' spaces."""

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from gymnasium import spaces
from tianshou.algorithm import A2C, DDPG, DQN, PPO, SAC, TD3, DiscreteSAC
from tianshou.algorithm.modelfree.discrete_sac import DiscreteSACPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy
from tianshou.algorithm.modelfree.sac import SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.utils.net.continuous import ContinuousActorDeterministic, ContinuousActorProbabilistic

from rl_bridges import SpaceError
from rl_bridges.keywords import DEFAULT_ENCODER, check_flags
from rl_bridges.nn.keywords import check_encoder_kwargs
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.errors import brief, brief_space
from tianshou_ext._sub_envs import layers
from tianshou_ext._upstream import is_known_release
from tianshou_ext._upstream.learner import (
    ClipsEachFactor,
    compute_targets_in_train_mode,
    drop_unread_fields,
    keep_packed_actions,
    quicken_optimizers,
)
from tianshou_ext._upstream.policy import UpdatesWithoutSampling
from tianshou_ext._upstream.sequences import learn_from_sequences
from tianshou_ext.learner.groups import joined_algorithms
from tianshou_ext.learner.n_step import compute_nstep_return
from tianshou_ext.learner.training_state import carry_training_state, load_checked_state
from tianshou_ext.module.actors import CategoricalActor, Critic, LogitsActor, QCritic, QModel
from tianshou_ext.module.any_space_policy import AnySpacePolicy
from tianshou_ext.module.exploring import Explores, ExploringDeterministicPolicy, ExploringQPolicy
from tianshou_ext.module.memory import RecurrentActor, RememberingCritic
from tianshou_ext.module.networks import Networks, gaussian
from tianshou_ext.spaces.bridge import BatchBridge
from tianshou_ext.spaces.seats import SeatsVectorEnv
from tianshou_ext.spaces.venv import SpacesVectorEnv

Algorithm = TypeVar("Algorithm")
Arguments = dict[str, Any]

LEARNING_RATE = 1e-3


class PerItemPPO(ClipsEachFactor, PPO):
    """Clips a ratio for each item. The product of 50 ratios would leave the clip range at the first step."""


def make_algorithm(
    algorithm_class: type[Algorithm],
    envs: SpacesVectorEnv | SeatsVectorEnv,
    *,
    encoder: str | None = DEFAULT_ENCODER,
    encoder_kwargs: Mapping[str, Any] | None = None,
    policy_kwargs: Mapping[str, Any] | None = None,
    memory: int | None = None,
    memory_steps: int = 32,
    **algorithm_kwargs: Any,
) -> Algorithm:
    """Builds an algorithm of Tianshou's whose networks fit the spaces, masks and roles of `envs`.

    Args:
        algorithm_class: PPO, A2C, DQN, SAC, DiscreteSAC, TD3, DDPG, or a subclass of one. For one Discrete,
            SAC gives a DiscreteSAC.
        envs: What `use_spaces` returned. Games with several groups give one algorithm for all, whose
            `groups` has each one's own.
        encoder: "ordered", "set", "attention", or None for an MLP on the flat layout.
        encoder_kwargs: Sizes, as keywords of `rl_bridges.nn.SpaceEncoder`.
        policy_kwargs: Keywords of the policy's class, such as `eps_training` or `deterministic_eval`.
        memory: For PPO or A2C, the size of a recurrent memory.
        memory_steps: A gradient reaches back through up to so many steps of it.
        algorithm_kwargs: Keywords of the algorithm's class. Each optimiser is Adam at 1e-3 unless given.

    >>> from tianshou_ext import EnvPoolVectorEnv, use_spaces
    >>> envs = use_spaces(EnvPoolVectorEnv.make("Snake-v1", 4, seed=0), action_mask=True)
    >>> type(make_algorithm(PPO, envs, gae_lambda=0.8)).__name__
    'PPO'
    >>> envs.close()
    """
    check_encoder_kwargs(encoder_kwargs, only_mlp=encoder is None)
    _check_arguments(policy_kwargs, algorithm_kwargs)
    keywords = (
        encoder,
        dict(encoder_kwargs or {}),
        dict(policy_kwargs or {}),
        _Memory.of(memory, memory_steps),
    )
    if isinstance(envs, SeatsVectorEnv):
        if len(envs.bridges) == 1:
            return _built(algorithm_class, envs.bridge, keywords, algorithm_kwargs)
        # Copies, since an object such as SAC's alpha must not serve two algorithms.
        built = (
            _built(algorithm_class, one, keywords, copy.deepcopy(algorithm_kwargs))
            for one in envs.bridges.values()
        )
        return joined_algorithms(dict(zip(envs.bridges, built, strict=True)))
    bridge = next((layer.bridge for layer in layers(envs) if isinstance(layer, SpacesVectorEnv)), None)
    if bridge is None:
        raise TypeError(f"make_algorithm takes the envs that use_spaces returns, found {type(envs).__name__}")
    algorithm = _built(algorithm_class, bridge, keywords, algorithm_kwargs)
    bridge.note_outer_wrappers(envs)
    return algorithm


def _built(
    cls: Any, bridge: BatchBridge, keywords: tuple[Any, Any, Any, Any], algorithm_kwargs: Arguments
) -> Any:
    if cls is SAC and isinstance(bridge.action_space, spaces.Discrete):
        cls = DiscreteSAC
    base = next((base for base in getattr(cls, "__mro__", ()) if base in _RECIPES), None)
    if base is None:
        names = ", ".join(base.__name__ for base in _RECIPES)
        raise TypeError(f"make_algorithm builds {names} and their subclasses, found {cls!r}")
    if bridge.spec.state and base not in (PPO, A2C):
        raise SpaceError(f"critic_state=True is for PPO and A2C, found {cls.__name__}.")
    parts = _Parts(cls, bridge, *keywords)
    if parts.memory and base not in (PPO, A2C):
        raise SpaceError(f"memory is for PPO and A2C, found {cls.__name__}.")
    arguments = _RECIPES[base](parts)
    if issubclass(cls, PPO) and parts.plan.acts_per_item:
        cls = PerItemPPO if cls is PPO else type(cls.__name__, (ClipsEachFactor, cls), {})
    algorithm = cls(**arguments | algorithm_kwargs)
    if base is A2C and parts.is_ragged and parts.plan.acts_per_item:
        keep_packed_actions(algorithm)
    quicken_optimizers(algorithm)
    carry_training_state(algorithm)
    algorithm.load_state_dict = partial(load_checked_state, algorithm)
    if isinstance(algorithm.policy, Explores):
        compute_targets_in_train_mode(algorithm)
    if parts.is_stock and base not in (PPO, A2C):
        # On the instance, so that the class stays Tianshou's own.
        algorithm.compute_nstep_return = compute_nstep_return
    if parts.memory:
        learn_from_sequences(algorithm, parts.memory.steps)
    elif parts.is_stock and cls is PPO:
        drop_unread_fields(algorithm)
    return algorithm


def _check_arguments(policy_kwargs: Any, algorithm_kwargs: Arguments) -> None:
    if not isinstance(policy_kwargs, Mapping | None):
        raise TypeError(f"policy_kwargs: expected a dict, found {brief(policy_kwargs)}")
    for name, value in (dict(policy_kwargs or {}) | algorithm_kwargs).items():
        if name.endswith("optim") and not (value is None or hasattr(value, "create_instances")):
            raise TypeError(
                f"{name}: expected one of Tianshou's optimiser factories, such as "
                f"AdamOptimizerFactory(lr=1e-3) from tianshou.algorithm.optim, found {brief(value)}"
            )
        if isinstance(value, str) and value.lower() in ("true", "false"):
            check_flags(**{name: value})


class _Memory(NamedTuple):
    size: int
    steps: int

    @classmethod
    def of(cls, size: int | None, steps: int) -> "_Memory | None":
        return (
            None
            if size is None
            else cls(checked_length(size, "memory"), checked_length(steps, "memory_steps"))
        )


class _Parts(Networks):
    def __init__(
        self,
        cls: type,
        bridge: BatchBridge,
        kind: str | None,
        sizes: Arguments,
        policy_kwargs: Arguments,
        memory: _Memory | None,
    ) -> None:
        super().__init__(bridge, kind, sizes)
        self._name, self._bridge, self._policy_kwargs = cls.__name__, bridge, policy_kwargs
        self.memory = memory
        self.is_stock = cls in _RECIPES and is_known_release()
        """A subclass may use what Tianshou's own update does not."""

    def policy(self, cls: type, **arguments: Any) -> Any:
        own_spaces = {"action_space": self.space, "observation_space": self._bridge.observation_space}
        return cls(**own_spaces | arguments | self._policy_kwargs)

    def require(self, fits: bool, needed: str) -> None:
        if not fits:
            found = (
                "one action for each item"
                if self.plan.acts_per_item
                else brief_space(self._bridge.actions.env_space)
            )
            raise SpaceError(f"{self._name} cannot choose {found}: it needs {needed}. Use PPO.")

    def continuous_critics(self, *names: str) -> Arguments:
        self.require(self.is_one_box and self.space.is_bounded(), "one Box of floats with finite bounds")
        return {name: self.make(Critic, action_size=self.space.shape[0]) for name in names}


def _adam(*names: str) -> Arguments:
    return {name: AdamOptimizerFactory(lr=LEARNING_RATE) for name in names}


def _on_policy(parts: _Parts) -> Arguments:
    if parts.memory:
        policy = parts.policy(AnySpacePolicy, actor=parts.make(RecurrentActor, memory=parts.memory.size))
    elif parts.is_one_choice and not parts.is_ragged:
        cls = UpdatesWithoutSampling if parts.is_stock else DiscreteActorPolicy
        policy = parts.policy(cls, actor=parts.make(CategoricalActor))
    elif parts.is_one_box:
        actor = parts.continuous_actor(ContinuousActorProbabilistic, unbounded=True)
        bounds = {} if parts.space.is_bounded() else {"action_scaling": False, "action_bound_method": None}
        with warnings.catch_warnings():  # Tianshou takes every such actor for a bounded one
            warnings.filterwarnings("ignore", "action_scaling and action_bound_method are only intended")
            policy = parts.policy(ProbabilisticActorPolicy, actor=actor, dist_fn=gaussian, **bounds)
    else:
        policy = parts.policy(AnySpacePolicy, actor=parts.make(LogitsActor))
    critic = (
        parts.make(RememberingCritic, action_size=parts.memory.size) if parts.memory else parts.make(Critic)
    )
    return {"policy": policy, "critic": critic, "max_grad_norm": 0.5, **_adam("optim")}


def _dqn(parts: _Parts) -> Arguments:
    parts.require(parts.is_one_choice, "one Discrete")
    policy = parts.policy(ExploringQPolicy, model=parts.make(QModel), eps_training=0.1)
    return {"policy": policy, "target_update_freq": 100, **_adam("optim")}


def _discrete_sac(parts: _Parts) -> Arguments:
    parts.require(parts.is_one_choice, "one Discrete")
    policy = parts.policy(DiscreteSACPolicy, actor=parts.make(CategoricalActor))
    critics = {name: parts.make(QCritic) for name in ("critic", "critic2")}
    return {"policy": policy, **critics, **_adam("policy_optim", "critic_optim")}


def _sac(parts: _Parts) -> Arguments:
    critics = parts.continuous_critics("critic", "critic2")
    actor = parts.continuous_actor(ContinuousActorProbabilistic, unbounded=True, conditioned_sigma=True)
    return {
        "policy": parts.policy(SACPolicy, actor=actor),
        **critics,
        **_adam("policy_optim", "critic_optim"),
    }


def _deterministic(parts: _Parts, critic_names: tuple[str, ...]) -> Arguments:
    critics = parts.continuous_critics(*critic_names)
    actor = parts.continuous_actor(ContinuousActorDeterministic)
    policy = parts.policy(ExploringDeterministicPolicy, actor=actor, exploration_noise="default")
    return {"policy": policy, **critics, **_adam("policy_optim", "critic_optim")}


_RECIPES: dict[type, Callable[[_Parts], Arguments]] = {
    PPO: _on_policy,
    A2C: _on_policy,
    DQN: _dqn,
    SAC: _sac,
    DiscreteSAC: _discrete_sac,
    TD3: partial(_deterministic, critic_names=("critic", "critic2")),
    DDPG: partial(_deterministic, critic_names=("critic",)),
}
