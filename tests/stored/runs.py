"""The scripts behind the stored checkpoints. Later releases run them unchanged, and then restore."""

from ray.rllib.algorithms.dqn import DQNConfig

from rllib_ext import use_envpool, use_spaces
from tests.rllib_ext.spaces.support import small
from tests.stored.contents import MAX_LEN, SIZES, Yard, check_and_flatten

FRAMES = {"img_height": 8, "img_width": 10, "stack_num": 2, "max_episode_steps": 20}
# The task and options of each run that uses a pool.
POOLS = {
    "pool": ("Pong-v5", FRAMES),
    "pool_frames": ("Pong-v5", FRAMES),
    "pool_choices": ("Minesweeper-v0", {}),
}


def on_pool(name):
    task, options = POOLS[name]
    return use_envpool(small(env=None), task, num_envs=2, **options)


def pool():
    return on_pool("pool").rl_module(model_config={"conv_filters": [[2, 4, 4]], "head_fcnet_hiddens": []})


def pool_frames():
    config = on_pool("pool_frames").rl_module(model_config={"conv_filters": [[2, 4, 4]]})
    return use_spaces(config)


def pool_choices():
    config = on_pool("pool_choices").rl_module(model_config={"fcnet_hiddens": [2]})
    return use_spaces(config, normalize=True)


def dqn():
    config = DQNConfig().training(
        train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=8, epsilon=[(0, 1), (20, 0)]
    )
    config = small(config, env=Yard).env_runners(rollout_fragment_length=24)
    return use_spaces(config, max_len=MAX_LEN, normalize=True, encoder_kwargs=SIZES)


def flat():
    config = small(env=Yard).env_runners(num_env_runners=1).evaluation(evaluation_interval=1)
    return use_spaces(config, max_len=MAX_LEN, layout="flat", normalize=True, encoder_kwargs=SIZES)


def connectors_alone():
    return small(env=Yard, lists=False).env_runners(env_to_module_connector=check_and_flatten)


def connectors_beside():
    config = small(env=Yard).env_runners(env_to_module_connector=check_and_flatten)
    return use_spaces(config, normalize=True, encoder_kwargs=SIZES)


RUNS = {
    run.__name__: run
    for run in (pool, pool_frames, pool_choices, dqn, flat, connectors_alone, connectors_beside)
}
