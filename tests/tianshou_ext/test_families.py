"""One task from each EnvPool family, through the adapter and the collector."""

import re
from pathlib import Path

import envpool
import pytest
from envpool.registration import registry

from tests.tianshou_ext.support import HashPolicy, count_bad_transitions
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, VectorReplayBuffer

TASKS = [
    "Pong-v5",
    "LunarLander-v3",
    "Acrobot-v1",
    "gfootball/academy_empty_goal_close-v1",
    "Highway-v0",
    "Snake-v1",
    "BabyAI-GoToObj-v0",
    "CheetahRun-v1",
    "HalfCheetah-v4",
    "MetaWorld/Reach-v3",
    "myoFingerReachFixed-v0",
    "PandaPickCube-v1",
    "FetchReach-v4",
    "Play2048-v1",
    "Taxi-v3",
    "D1Basic-v1",
]


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("task", TASKS)
def test_family(task, tmp_path, monkeypatch):
    # ViZDoom writes its settings into the working directory.
    monkeypatch.chdir(tmp_path)
    envs = EnvPoolVectorEnv.make(task, 1, seed=1, max_episode_steps=4)
    space = envs.observation_space[0]
    assert envs.reset()[0][0] in space
    assert envs.step([envs.action_space[0].sample()])[0][0] in space
    collector = BatchedCollector(HashPolicy(envs.action_space[0]), envs, VectorReplayBuffer(10, 1))
    stats = collector.collect(n_step=10, reset_before_collect=True, gym_reset_kwargs={"seed": 2})
    collector.close()
    assert stats.n_collected_steps == 10
    assert count_bad_transitions(collector.buffer, task, 2, check_actions=False, max_episode_steps=4) == 0


def test_the_docs_list_every_family_that_needs_no_system_library():
    families = {registry.specs[task][0] for task in envpool.list_all_envs()}
    assert families - {registry.specs[task][0] for task in TASKS} == {"envpool.procgen"}
    manual = (Path(__file__).parents[2] / "docs" / "envpool.md").read_text()
    assert set(TASKS) <= set(re.findall(r"`([^`\n]+)`", manual))
