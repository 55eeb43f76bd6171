"""Puts an experiment's envs into `use_spaces`."""

import inspect
import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces
from tianshou.highlevel.env import EnvFactory, Environments, EnvMode, EnvType, VectorEnvType
from tianshou.highlevel.persistence import Persistence

from rl_bridges import SpaceError
from rl_bridges.spaces.errors import brief_space
from rl_bridges.upgrade.pickles import loads
from tianshou_ext._upstream.factories import MakesOnlyVectorEnvs
from tianshou_ext.spaces.bridge import BatchBridge
from tianshou_ext.spaces.configure import use_spaces
from tianshou_ext.spaces.venv import SpacesVectorEnv

_BRIDGE_FILE = "bridge.pkl"


class SpacesEnvFactory(MakesOnlyVectorEnvs):
    """Puts another factory's envs into `use_spaces`. Test and watch envs follow the training envs.

    The settings and statistics are saved beside the policy, as bridge.pkl, and restored with it.

    Args:
        factory: Any of Tianshou's env factories, or an EnvPoolEnvFactory.
        keywords: Those of `use_spaces`.
    """

    def __init__(self, factory: EnvFactory, **keywords: Any) -> None:
        if not isinstance(factory, EnvFactory) or isinstance(factory, SpacesEnvFactory):
            raise TypeError(f"factory: expected a factory of unencoded envs, found {type(factory).__name__}")
        known = inspect.signature(use_spaces).parameters.keys() - {"venv", "like"}
        if unknown := sorted(keywords.keys() - known):
            raise TypeError(f"SpacesEnvFactory takes {sorted(known)}, found {unknown}")
        super().__init__(VectorEnvType.DUMMY)
        self.factory, self.keywords = factory, keywords

    def create_venv(self, num_envs: int, mode: EnvMode, seed: int | None = None) -> SpacesVectorEnv:
        return use_spaces(self.factory.create_venv(num_envs, mode, seed), **self.keywords)

    def create_envs(
        self,
        num_training_envs: int,
        num_test_envs: int,
        create_watch_env: bool = False,
        seed: int | None = None,
    ) -> Environments:
        seeds = np.random.default_rng(seed).integers(2**31, size=3).tolist()
        training = self.create_venv(num_training_envs, EnvMode.TRAINING, seeds[0])
        test = use_spaces(self.factory.create_venv(num_test_envs, EnvMode.TEST, seeds[1]), like=training)
        watch = self.factory.create_venv(1, EnvMode.WATCH, seeds[2]) if create_watch_env else None
        return SpacesEnvironments(training, test, None if watch is None else use_spaces(watch, like=training))


class SpacesEnvironments(Environments):
    def __init__(
        self, training: SpacesVectorEnv, test: SpacesVectorEnv, watch: SpacesVectorEnv | None
    ) -> None:
        self.bridge: BatchBridge = training.bridge
        actions, plan = self.bridge.action_space, self.bridge.spec.plan
        if isinstance(actions, spaces.Dict) or (plan and plan.acts_per_item):
            raise SpaceError(
                "The policies of Tianshou's builders cannot choose a Dict, a Tuple, a list or one action for "
                f"each item, and these envs take {brief_space(self.bridge.actions.env_space)}. "
                "Use make_algorithm."
            )
        # Tianshou reads only the spaces of this env.
        env: Any = SimpleNamespace(observation_space=self.bridge.observation_space, action_space=actions)
        super().__init__(env, training, test, watch)
        self.set_persistence(_SavesBridge())
        if isinstance(actions, spaces.Box):
            self.max_action = actions.high[0]  # for Tianshou's scaled noise

    def get_type(self) -> EnvType:
        return EnvType.CONTINUOUS if isinstance(self.get_action_space(), spaces.Box) else EnvType.DISCRETE

    def get_action_shape(self) -> Any:
        space: Any = self.get_action_space()
        if not isinstance(space, spaces.Box | spaces.Discrete):
            raise SpaceError(
                f"Tianshou's own actors cannot choose {brief_space(space)}. Use SpacesActorFactory."
            )
        return space.shape or int(space.n)  # type: ignore[union-attr]

    def get_observation_shape(self) -> Any:
        if (shape := self.get_observation_space().shape) is None:
            raise SpaceError(
                "Tianshou's own networks cannot read padded observations, or follow masks and roles. "
                "Use SpacesActorFactory and SpacesCriticFactory, or for DQN SpacesModelFactory. To ignore a "
                "mask, pass action_mask=False to SpacesEnvFactory."
            )
        return shape

    def info(self) -> dict[str, Any]:
        return {"action_space": str(self.get_action_space()), "flat": self.bridge.spec.flat}


class _SavesBridge(Persistence):
    def persist(self, event: Any, world: Any) -> None:
        Path(world.persist_path(_BRIDGE_FILE)).write_bytes(pickle.dumps(world.envs.bridge))

    def restore(self, event: Any, world: Any) -> None:
        saved, own = loads(Path(world.restore_path(_BRIDGE_FILE)).read_bytes()), world.envs.bridge
        if (saved.normalizer is None) != (own.normalizer is None):
            raise ValueError(f"The saved policy was trained with normalize={saved.normalizer is not None}.")
        if own.normalizer:
            own.normalizer.set_state(saved.normalizer.get_state())
