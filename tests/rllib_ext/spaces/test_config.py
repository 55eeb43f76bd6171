"""A config under Tune, in a pickle and in a spawned process."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import cloudpickle
import gymnasium as gym
import pytest
from gymnasium.spaces import Discrete
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

from rl_bridges import register_space
from rl_bridges.spaces import registry
from rllib_ext import load_policy, use_envpool, use_spaces
from tests.rllib_ext.spaces.support import KeyedEnv, built, small
from tests.spaces.catalogue import MAX_LEN
from tests.stored.contents import Lamp, World, decode_lamp, encode_lamp, lamp_space

pytestmark = pytest.mark.usefixtures("local_ray")


def run_script(folder, code):
    (folder / "script.py").write_text(code)
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    return subprocess.check_output([sys.executable, "script.py"], cwd=folder, env=env, text=True, timeout=250)


class Fussy(KeyedEnv):
    def __init__(self, config):
        assert not config, config
        super().__init__(config)


def test_tune_searches_over_the_keywords(tmp_path):
    config = use_spaces(
        small(env=Fussy),
        max_len={"body.ids": tune.choice([5, 6])},
        normalize=tune.grid_search([False, True]),
        encoder_kwargs={"width": tune.sample_from(lambda _: 12)},
    )
    with pytest.raises(ValueError, match=r"Pass the config to tune\.Tuner"):
        config.build_algo()
    saving = tune.CheckpointConfig(checkpoint_at_end=True)
    run = tune.RunConfig(
        storage_path=str(tmp_path), stop={"training_iteration": 1}, checkpoint_config=saving, verbose=0
    )
    found = set()
    for result in tune.Tuner("PPO", param_space=config, run_config=run).fit():
        chosen, policy = result.config["env_config"]["use_spaces"], load_policy(result.checkpoint)
        assert policy.bridge.spec.codec.max_len == chosen["max_len"]
        assert "out_features=12" in repr(policy.module)
        found.add((chosen["normalize"], policy.bridge.normalizer is not None))
    assert found == {(False, False), (True, True)}


def test_a_trial_on_a_pool_gets_its_choice():
    config = use_spaces(small(), layout=tune.grid_search(["flat", "padded"]))
    as_dict = use_envpool(config, "Knapsack-v1", num_envs=2).to_dict()
    as_dict["env_config"]["use_spaces"]["layout"] = "padded"
    with built(PPOConfig.from_dict(as_dict)) as algorithm:
        assert "weights" in algorithm.env_runner.sample(num_timesteps=2)[0].get_observations()


def test_a_search_that_cannot_work_fails_at_once():
    with pytest.raises(ValueError, match="layout must be one of"):
        use_spaces(small(), layout=tune.grid_search(["flat", "wide"]))
    with pytest.raises(ValueError, match="spells out spaces"):
        use_spaces(small().environment(action_space=Discrete(2)), normalize=tune.grid_search([False, True]))


OPEN_AND_SAMPLE = """
import pickle
config = pickle.load(open("config.pkl", "rb"))
print(len(config.env_runner_cls(config=config).sample(num_timesteps=1)[0]), "step")
"""


def test_unrelated_registrations_are_never_opened_and_stay_out_of_checkpoints(tmp_path, monkeypatch):
    (modules := tmp_path / "modules").mkdir()
    (modules / "only_here.py").write_text("import gymnasium\nclass Stranger(gymnasium.Space): pass")
    monkeypatch.syspath_prepend(modules)
    monkeypatch.setattr(registry, "_registered", {})
    functions, lock = {"space": lamp_space, "encode": encode_lamp, "decode": decode_lamp}, threading.Lock()
    register_space(__import__("only_here").Stranger, **functions)
    register_space(type("Locked", (gym.Space,), {}), **functions | {"space": lambda _: lock})
    register_space(Lamp, **functions)
    config = use_spaces(small(env=World), max_len=MAX_LEN, action_max_len=2)
    (tmp_path / "config.pkl").write_bytes(cloudpickle.dumps(config))
    assert "1 step" in run_script(tmp_path, OPEN_AND_SAMPLE)
    with built(config.evaluation(evaluation_interval=1)) as algorithm:
        algorithm.save_to_path(str(tmp_path / "checkpoint"))
    saved = b"".join(path.read_bytes() for path in (tmp_path / "checkpoint").rglob("*.pkl"))
    assert b"lamp_space" in saved
    assert b"Stranger" not in saved


SPAWNED = """
import multiprocessing
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    import gymnasium as gym, ray
    from ray import tune
    from rl_bridges import Codec
    from rllib_ext import use_spaces
    from tests.rllib_ext.spaces.support import *

    ray.init(address="local", num_cpus=1, include_dashboard=False)
    tune.register_env("by tune", lambda config: KeyedEnv(config))
    gym.register("ByGym-v0", lambda: KeyedEnv(), disable_env_checker=True)
    for name in ("by tune", "ByGym-v0"):
        config = use_spaces(small(env=name).env_runners(gym_env_vectorize_mode="async"), max_len=4)
        runner = config.env_runner_cls(config=config)
        check_episodes(runner.sample(num_timesteps=10), Codec(keyed(LISTS), 4))
        runner.stop()
        print(name, "is exact")
"""


def test_a_registered_name_reaches_spawned_sub_envs(tmp_path):
    assert run_script(tmp_path, SPAWNED).count("is exact") == 2
