"""The columnar buffers, against RLlib's own and against the episodes that went in."""

import copy
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import tree
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer
from scipy.stats import chi2_contingency, chisquare

from rllib_ext import BatchedEnvRunner, use_envpool
from rllib_ext.learner.priorities import PriorityTree
from rllib_ext.learner.replay import ColumnarReplayBuffer, PrioritizedColumnarReplayBuffer
from rllib_ext.learner.slots import SlotArray
from tests.rllib_ext.runner.support import small_config

GAMMA, ALPHA, BETA = 0.9, 0.7, 0.4
KINDS = ["uniform", "prioritized"]


class Stream:
    """Chunks of several envs' episodes. An observation names its episode and step, and no reward repeats."""

    def __init__(self, seed, envs=4, longest=9, nested=False, as_arrays=True):
        self.random, self.longest, self.nested, self.as_arrays = (
            np.random.default_rng(seed),
            longest,
            nested,
            as_arrays,
        )
        self.lengths, self.rewards, self.is_terminated, self.seen = [], [], [], []
        self.running = [self.begin() for _ in range(envs)]

    def begin(self):
        self.lengths.append(int(self.random.integers(1, self.longest + 1)))
        self.rewards.append(self.random.normal(size=self.lengths[-1]))
        self.is_terminated.append(self.random.random() < 0.5)
        self.seen.append(0)
        return len(self.seen) - 1

    def observation(self, number, t):
        place = np.array([number, t], np.float32)
        return {"place": place, "pair": (np.int8(t), np.array([t % 2 == 0]))} if self.nested else place

    def sample(self):
        chunks = []
        for env, number in enumerate(self.running):
            start = self.seen[number]
            stop = self.seen[number] = min(start + int(self.random.integers(1, 5)), self.lengths[number])
            first, is_over = max(0, start - 1), stop == self.lengths[number]
            chunk = SingleAgentEpisode(
                str(number),
                observations=[self.observation(number, t) for t in range(first, stop + 1)],
                actions=[np.int32(100 * number + t) for t in range(first, stop)],
                rewards=list(self.rewards[number][first:stop]),
                terminated=is_over and self.is_terminated[number],
                truncated=is_over and not self.is_terminated[number],
                t_started=start,
                len_lookback_buffer=start - first,
            )
            chunks.append(chunk.to_numpy() if self.as_arrays else chunk)
            if is_over:
                self.running[env] = self.begin()
        return chunks

    def check(self, batch):
        """Each row is what this stream made."""
        for index in range(len(batch["rewards"])):
            row = tree.map_structure(lambda column, index=index: column[index], batch)
            number, t = place_of(row["obs"])
            stop = t + row["n_step"]
            is_over = stop == self.lengths[number]
            np.testing.assert_equal(row["obs"], self.observation(number, t))
            np.testing.assert_equal(row["new_obs"], self.observation(number, stop))
            assert row["actions"] == 100 * number + t
            assert row["rewards"] == pytest.approx(
                np.polyval(self.rewards[number][t:stop][::-1], GAMMA), abs=1e-6
            )
            assert row["terminateds"] == (is_over and self.is_terminated[number])
            assert row["truncateds"] == (is_over and not self.is_terminated[number])


def place_of(observation):
    return tuple(map(int, observation["place"] if isinstance(observation, dict) else observation))


def ours(kind, capacity):
    if kind == "uniform":
        return ColumnarReplayBuffer(capacity, seed=0)
    return PrioritizedColumnarReplayBuffer(capacity, ALPHA, seed=0)


def stock(kind, capacity):
    buffer = (
        EpisodeReplayBuffer(capacity)
        if kind == "uniform"
        else PrioritizedEpisodeReplayBuffer(capacity, alpha=ALPHA)
    )
    buffer.rng = np.random.default_rng(0)
    return buffer


def stock_batch(buffer, size, n_step):
    episodes = buffer.sample(
        size, n_step=n_step, gamma=GAMMA, beta=BETA, batch_length_T=0, sample_episodes=True
    )
    return as_batch(episodes)


def as_batch(episodes):
    """By RLlib's own learner connectors."""
    pipeline = SACConfig().build_learner_connector(None, None)
    pipeline.remove("NumpyToTensor")
    # They would gather the rows of one episode, and so change the order.
    for number, episode in enumerate(episodes):
        episode.id_ = str(number)
    return pipeline(rl_module=None, episodes=episodes)


def places(batch):
    obs = batch["obs"]
    return list(map(place_of, obs["place"] if isinstance(obs, dict) else obs))


def filled(kind, capacity=1000, samples=8, **options):
    stream, buffers = Stream(1, **options), (stock(kind, capacity), ours(kind, capacity))
    for _ in range(samples):
        chunks = stream.sample()
        for buffer in buffers:
            buffer.add(chunks)
    return stream, *buffers


def set_priorities(theirs, mine):
    """The same to each step, as a function of its place."""
    for buffer, batch in ((theirs, stock_batch(theirs, 1500, 1)), (mine, mine.train_batch(1500, 1, GAMMA))):
        assert len(set(places(batch))) == len(buffer)
        buffer.update_priorities(np.array([0.2 + (3 * number + t) % 5 for number, t in places(batch)]))


def assert_same_rows(expected, found):
    def by_start(batch):
        rows = (
            tree.map_structure(lambda column, i=i: column[i], batch) for i in range(len(batch["rewards"]))
        )
        return {(*place_of(row["obs"]), int(row["n_step"])): row for row in rows}

    theirs, mine = by_start(expected), by_start(found)
    assert found.keys() == expected.keys()
    shared = theirs.keys() & mine.keys()
    # The rest run past an episode's end, which has a test of its own.
    assert len(shared) > 0.5 * len(theirs)
    for key in shared:
        tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), theirs[key], mine[key])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_step", [1, 3, (1, 4)])
@pytest.mark.parametrize(("nested", "as_arrays"), [(False, True), (True, True), (True, False)])
def test_rows_are_right_while_episodes_come_and_go(kind, n_step, nested, as_arrays):
    stream, buffer = Stream(0, nested=nested, as_arrays=as_arrays), ours(kind, 60)
    for round_ in range(30):
        buffer.add(stream.sample() + stream.sample())
        assert len(buffer) <= 60
        if round_ % 3 == 2:
            stream.check(batch := buffer.train_batch(40, n_step, GAMMA, BETA))
            buffer.update_priorities(np.abs(batch["rewards"]))
    assert buffer.get_added_timesteps() == sum(stream.seen) > 400
    if nested:
        assert [leaf.dtype for leaf in tree.flatten(batch["obs"])] == [np.int8, bool, np.float32]


@pytest.mark.parametrize(
    ("kind", "n_step"), [("uniform", 1), ("uniform", 3), ("uniform", (1, 4)), ("prioritized", 1)]
)
def test_rows_weights_and_distribution_equal_rllibs(kind, n_step):
    stream, theirs, mine = filled(kind)
    if kind == "prioritized":
        set_priorities(theirs, mine)
        # New steps get the largest priority so far.
        chunks = stream.sample()
        theirs.add(chunks), mine.add(chunks)
    expected, found = stock_batch(theirs, 3000, n_step), mine.train_batch(3000, n_step, GAMMA, BETA)
    assert_same_rows(expected, found)
    counts = [Counter(places(batch)) for batch in (expected, found)]
    assert counts[0].keys() == counts[1].keys()
    assert chi2_contingency([[one[key] for key in counts[0]] for one in counts]).pvalue > 0.01
    assert (len(set(found["weights"].tolist())) > 3) == (kind == "prioritized")


def test_a_run_past_the_end_keeps_its_termination_which_rllibs_uniform_buffer_loses():
    episode = SingleAgentEpisode(
        observations=[0.0, 1.0], actions=[0], rewards=[1.0], terminated=True, len_lookback_buffer=0
    )
    theirs, mine = stock("uniform", 10), ours("uniform", 10)
    theirs.add(episode), mine.add(episode)
    batches = stock_batch(theirs, 1, 2), mine.train_batch(1, 2, GAMMA)
    assert [(batch["terminateds"][0], batch["n_step"][0]) for batch in batches] == [(False, 2), (True, 1)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_episodes_are_evicted_and_the_same_metrics_logged(kind):
    _, theirs, mine = filled(kind, capacity=100, samples=40, longest=6)
    assert (len(mine), mine.get_num_episodes()) == (len(theirs), theirs.get_num_episodes())
    assert set(places(stock_batch(theirs, 1500, 1))) == set(places(mine.train_batch(1500, 1, GAMMA)))
    expected, found = (MetricsLogger.peek_results(buffer.get_metrics()) for buffer in (theirs, mine))
    assert found["num_env_steps_evicted"] > 100
    # Ray 2.54 swaps these two for the module.
    for ours_name, source in (("episodes", "num_episodes_added"), ("steps", "num_env_steps_added")):
        for suffix in ("", "_lifetime"):
            expected[f"num_module_{ours_name}_added{suffix}"] = {"default_policy": expected[source]}
    np.testing.assert_equal(found, expected)


def test_every_step_is_drawn_by_its_priority_however_near_the_end():
    stream, theirs, mine = filled("prioritized")
    set_priorities(theirs, mine)
    expected, found = stock_batch(theirs, 3000, 1), mine.train_batch(3000, 10, GAMMA)
    stream.check(found)
    counts = [Counter(places(batch)) for batch in (expected, found)]
    assert counts[0].keys() == counts[1].keys()
    assert chi2_contingency([[one[key] for key in counts[0]] for one in counts]).pvalue > 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_steps_are_not_joined_across_a_lost_chunk(kind):
    stream, buffer = Stream(2, longest=30), ours(kind, 1000)
    for round_ in range(30):
        chunks = stream.sample()
        buffer.add(chunks if round_ % 3 else [])
    stream.check(buffer.train_batch(500, 2, GAMMA))


@pytest.mark.parametrize("kind", KINDS)
def test_an_episode_longer_than_the_capacity_and_one_evicted_under_way(kind):
    stream, buffer = Stream(3, envs=2, longest=200), ours(kind, 10)
    for _ in range(60):
        buffer.add(stream.sample())
        assert len(buffer) <= 10
        stream.check(buffer.train_batch(8, 1, GAMMA))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", ["RLlib's", "our own"])
def test_a_saved_state_restores_and_its_episodes_go_on(kind, source):
    stream, theirs, mine = filled(kind, capacity=70, samples=14, longest=6)
    if kind == "prioritized":
        set_priorities(theirs, mine)
    restored = ours(kind, 70)
    restored.set_state(pickle.loads(pickle.dumps((theirs if source == "RLlib's" else mine).get_state())))
    assert restored.get_sampled_timesteps() == theirs.get_sampled_timesteps()
    for _ in range(2):
        chunks = stream.sample()
        theirs.add(chunks), restored.add(chunks)
    assert (len(restored), restored.get_num_episodes()) == (len(theirs), theirs.get_num_episodes())
    assert restored.get_added_timesteps() == theirs.get_added_timesteps()
    assert_same_rows(stock_batch(theirs, 500, 2), found := restored.train_batch(500, 2, GAMMA, BETA))
    stream.check(found)


def test_sample_gives_episodes_as_rllibs_buffers_do():
    stream, _, mine = filled("prioritized", nested=True)
    stream.check(as_batch(mine.sample(num_items=20, n_step=2, gamma=GAMMA, beta=BETA, sample_episodes=True)))


def test_bad_input_is_named_and_leaves_the_buffer_whole():
    stream, _, mine = filled("prioritized")
    size = len(mine)
    with pytest.raises(ValueError, match="is empty"):
        ours("uniform", 5).train_batch(1, 1, GAMMA)
    with pytest.raises(ValueError, match="capacity"):
        ours("uniform", 0)
    with pytest.raises(ValueError, match=r"observations: .* shape \[2\], found \[1\]"):
        mine.add(
            SingleAgentEpisode(observations=[np.ones(1)] * 2, actions=[0], rewards=[0], len_lookback_buffer=0)
        )
    with pytest.raises(ValueError, match="format 2"):
        mine.set_state(mine.get_state() | {"columnar_format": 2})
    mine.train_batch(2, 1, GAMMA)
    with pytest.raises(ValueError, match="each of 2 rows, found 3"):
        mine.update_priorities(np.ones(3))
    with pytest.raises(ValueError, match="NaN"):
        mine.update_priorities([1.0, np.nan])
    assert len(mine) == size
    stream.check(mine.train_batch(50, 2, GAMMA))


def test_a_deep_tree_draws_in_proportion():
    random, tree_ = np.random.default_rng(0), PriorityTree(np.ones(100_000))
    tree_.set(np.arange(100_000), 0.0)
    slots, priorities = random.choice(100_000, 40, replace=False), random.uniform(0.5, 4, 40)
    tree_.set(slots, priorities)
    tree_ = tree_.with_room_for(150_000)
    counts = Counter(tree_.draw(random, 20_000).tolist())
    assert counts.keys() == set(slots.tolist())
    assert chisquare([counts[slot] for slot in slots], 20_000 * priorities / priorities.sum()).pvalue > 0.01
    assert tree_.minimum() == pytest.approx(priorities.min())


def test_more_episodes_than_16_bits_count_stay_apart():
    buffer, step = ours("uniform", 10**5), {"actions": [0], "rewards": [0.0], "len_lookback_buffer": 0}
    episode = SingleAgentEpisode(observations=[0.0, 1.0], terminated=True, **step).to_numpy()
    for _ in range(7):
        buffer.add([episode] * 10**4)
    buffer.train_batch(50_000, 1, GAMMA)
    metrics = MetricsLogger.peek_results(buffer.get_metrics())
    assert metrics["num_episodes_per_sample"] == metrics["num_env_steps_per_sample"] > 30_000


@pytest.mark.parametrize("first", [np.uint8(7), np.int32(7), np.float32(51 / 255), np.float64(7), np.True_])
@pytest.mark.parametrize(
    "later", [np.uint8(9), np.int64(9), np.int32(-300), np.float32(1), np.float32(0.3), np.float64(1)]
)
def test_a_column_gives_back_what_it_got_whatever_follows(first, later):
    values = [np.full((1, 2, 2, 2), value) for value in (first, later, first)]
    column = SlotArray.like(values[0])
    column.resize(3)
    for slot, value in enumerate(values):
        column.write(np.array([slot]), value)
    if {type(first), type(later)} == {np.uint8, np.float32}:  # the two forms of a frame
        values = [value / np.float32(255) if value.dtype == np.uint8 else value for value in values]
    np.testing.assert_array_equal(column.read(np.arange(3)), np.concatenate(values), strict=True)


def allocated_by_a_copy(buffer):
    tracemalloc.start()
    twin = copy.deepcopy(buffer)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(twin) == len(buffer)
    return size


def test_atari_frames_are_kept_once_as_bytes_and_come_back_exactly():
    config = use_envpool(small_config(), "Pong-v5", num_envs=1, max_episode_steps=40)
    runner, buffer, frames = (
        BatchedEnvRunner(config=config.rl_module(model_config={})),
        ours("uniform", 200),
        set(),
    )
    sizes = []
    for _ in range(60):
        buffer.add(chunks := runner.sample(num_timesteps=10, random_actions=True))
        seen = [frame for chunk in chunks for frame in chunk.get_observations()]
        frames |= {hash(form.tobytes()) for frame in seen for form in (frame, frame / np.float32(255))}
        sizes.append(allocated_by_a_copy(buffer))
    assert max(sizes) < 1.2 * 200 * 84 * 84 * 4
    assert sizes[-1] < 1.02 * sizes[30]

    # Not bytes over 255, so all frames must become floats.
    odd = np.full((2, 84, 84, 4), 0.123, np.float32)
    for _ in range(2):
        batch = buffer.train_batch(400, 1, GAMMA)
        assert {hash(frame.tobytes()) for frame in (*batch["obs"], *batch["new_obs"])} <= frames
        frames.add(hash(odd[0].tobytes()))
        buffer.add(
            SingleAgentEpisode(observations=list(odd), actions=[0], rewards=[0.0], len_lookback_buffer=0)
        )
    assert (batch["obs"][:, 0, 0, 0] == odd[0, 0, 0, 0]).any()
