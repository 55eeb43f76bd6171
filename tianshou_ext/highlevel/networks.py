"""Builds an experiment's networks for any space, as `make_algorithm` does."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tianshou.highlevel.env import Environments
from tianshou.highlevel.module.actor import ActorFactory
from tianshou.highlevel.module.critic import CriticFactory
from tianshou.highlevel.module.intermediate import IntermediateModule, IntermediateModuleFactory
from tianshou.utils.net.continuous import ContinuousActorDeterministic, ContinuousActorProbabilistic
from tianshou.utils.net.discrete import dist_fn_categorical_from_logits
from torch import nn

from rl_bridges import SpaceError
from rl_bridges.keywords import DEFAULT_ENCODER, check_flags
from rl_bridges.nn.keywords import check_encoder_kwargs
from rl_bridges.spaces.errors import brief_space
from tianshou_ext.highlevel.envs import SpacesEnvironments
from tianshou_ext.module.actors import CategoricalActor, Critic, LogitsActor, QCritic, QModel
from tianshou_ext.module.any_space_policy import distribution_for
from tianshou_ext.module.networks import Networks, gaussian
from tianshou_ext.spaces.bridge import needs_rectangles


class _WithEncoder:
    def __init__(
        self, *, encoder: str | None = DEFAULT_ENCODER, encoder_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        check_encoder_kwargs(encoder_kwargs, only_mlp=encoder is None)
        self.encoder, self.encoder_kwargs = encoder, dict(encoder_kwargs or {})

    def networks(self, envs: Environments) -> Networks:
        if not isinstance(envs, SpacesEnvironments):
            raise TypeError(
                f"{type(self).__name__} needs encoded envs. Give the builder SpacesEnvFactory(env_factory)."
            )
        return Networks(envs.bridge, self.encoder, self.encoder_kwargs)

    def choosing_one(self, envs: Environments) -> Networks:
        if not (networks := self.networks(envs)).is_one_choice:
            raise SpaceError(
                f"This algorithm cannot choose {brief_space(networks.space)}: it needs one Discrete. Use PPO."
            )
        return networks


class SpacesActorFactory(_WithEncoder, ActorFactory):
    """Builds actors for `with_actor_factory`, which follow the masks and roles of a SpacesEnvFactory.

    Args:
        encoder: "ordered", "set", "attention", or None for an MLP on the flat layout.
        encoder_kwargs: Sizes, as keywords of `rl_bridges.nn.SpaceEncoder`.
        deterministic: For DDPG and TD3, whose actors give an action and not a distribution.
        conditioned_sigma: Whether a Gaussian's deviation depends on the observation, as is usual in SAC.
    """

    def __init__(
        self,
        *,
        encoder: str | None = DEFAULT_ENCODER,
        encoder_kwargs: Mapping[str, Any] | None = None,
        deterministic: bool = False,
        conditioned_sigma: bool = False,
    ) -> None:
        super().__init__(encoder=encoder, encoder_kwargs=encoder_kwargs)
        check_flags(deterministic=deterministic, conditioned_sigma=conditioned_sigma)
        self.deterministic, self.conditioned_sigma = deterministic, conditioned_sigma

    def create_module(self, envs: Environments, device: Any) -> nn.Module:
        networks = self.networks(envs)
        if not networks.is_one_box and (self.deterministic or self.conditioned_sigma):
            raise SpaceError(
                f"deterministic and conditioned_sigma are for one Box, found {brief_space(networks.space)}"
            )
        if self.deterministic:
            actor = networks.continuous_actor(ContinuousActorDeterministic)
        elif networks.is_one_box:
            options = {"unbounded": True, "conditioned_sigma": self.conditioned_sigma}
            actor = networks.continuous_actor(ContinuousActorProbabilistic, **options)
        else:
            actor = networks.make(CategoricalActor if networks.is_one_choice else LogitsActor)
        return actor.to(device)

    def create_dist_fn(self, envs: Environments) -> Any:
        networks = self.networks(envs)
        if self.deterministic:
            raise ValueError("This algorithm needs a distribution. Leave out deterministic=True.")
        if networks.is_one_box:
            return gaussian
        return (
            dist_fn_categorical_from_logits
            if networks.is_one_choice
            else partial(distribution_for, networks.spec)
        )


class SpacesCriticFactory(_WithEncoder, CriticFactory):
    """Builds critics for `with_critic_factory` and `with_common_critic_factory`.

    Args:
        encoder: "ordered", "set", "attention", or None for an MLP on the flat layout.
        encoder_kwargs: Sizes, as keywords of `rl_bridges.nn.SpaceEncoder`.
    """

    def create_module(
        self,
        envs: Environments,
        device: Any,
        use_action: bool,
        discrete_last_size_use_action_shape: bool = False,
    ) -> nn.Module:
        if discrete_last_size_use_action_shape and envs.get_type().is_discrete():
            return self.choosing_one(envs).make(QCritic).to(device)
        networks = self.networks(envs)
        return networks.make(Critic, action_size=networks.space.shape[0] if use_action else 0).to(device)


class SpacesModelFactory(_WithEncoder, IntermediateModuleFactory):
    """Builds models for DQN's `with_model_factory`.

    Args:
        encoder: "ordered", "set", "attention", or None for an MLP on the flat layout.
        encoder_kwargs: Sizes, as keywords of `rl_bridges.nn.SpaceEncoder`.
    """

    def create_intermediate_module(self, envs: Environments, device: Any) -> IntermediateModule:
        networks = self.choosing_one(envs)
        if networks.is_ragged:
            raise SpaceError(needs_rectangles("The DQN policy of Tianshou's builder", networks.spec))
        return IntermediateModule(networks.make(QModel).to(device), int(networks.space.n))
