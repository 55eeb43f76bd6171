"""Replays recorded games in the raw env, and works out each seat's episodes without the product's players."""

import itertools
from collections import Counter, defaultdict

import envpool
import numpy as np

from rl_bridges import Codec
from rl_bridges.pool.multi_player import MultiPlayerPool
from tests.players.games import MAX_LEN


def fingerprint(space, observations, actions, rewards, terminated, truncated):
    """Makes an episode comparable. Its return is the sum of these rewards."""
    flat = Codec(space, MAX_LEN).flatten_batch(observations)
    moves = [np.round(np.ravel(action).astype(float), 3).tolist() for action in actions]
    return repr(
        (flat.round(4).tolist(), moves, np.round(rewards, 3).tolist(), bool(terminated), bool(truncated))
    )


class Ledger:
    """Follows one game. What a seat earns counts for its last move, or else for its first."""

    def __init__(self, space_of, episodes):
        self.space_of, self.episodes = space_of, episodes
        self.moves, self.rewards = defaultdict(list), defaultdict(lambda: [0.0])

    def move(self, seat, obs, action):
        self.rewards[seat] += [0.0] * bool(self.moves[seat])
        self.moves[seat].append((obs, action))

    def pay(self, rewards):
        for seat, reward in rewards:
            self.rewards[seat][-1] += float(reward)

    def end(self, seat, obs, terminated, truncated):
        rewards = self.rewards.pop(seat, None)
        if moves := self.moves.pop(seat, None):
            seen, actions = zip(*moves, strict=True)
            self.episodes[
                fingerprint(self.space_of(seat), [*seen, obs], actions, rewards, terminated, truncated)
            ] += 1


class ZooRecorder:
    """Makes envs that give each game a seed of its own, and note it with the actions."""

    def __init__(self, make_env):
        self.make_env, self.envs, self.seeds = make_env, [], itertools.count()

    def __deepcopy__(self, memo):
        return self

    def __call__(self):
        env, actions = self.make_env(), []
        self.envs.append(games := [])
        reset, step = env.reset, env.step

        def noting_reset(seed=None, options=None):
            nonlocal actions
            games.append((seed := next(self.seeds), actions := []))
            return reset(seed=seed)

        env.reset, env.step = noting_reset, lambda action: (actions.append(action), step(action))[1]
        return env

    def episodes(self):
        episodes = Counter()
        for games in self.envs:
            env = self.make_env()  # one for each, since the zombies' reset leaves something of the last game
            for seed, actions in games:
                replay = _replay_turns if hasattr(env, "last") else _replay_rounds
                replay(env, seed, actions, Ledger(env.observation_space, episodes))
        return episodes

    def forget_finished(self):
        """Drops the games that probes and a framework's checks have played."""
        for games in self.envs:
            del games[: -1 if games and not games[-1][1] else None]


def _replay_turns(env, seed, actions, ledger):
    env.reset(seed=seed)
    for action in actions:
        agent = env.agent_selection
        if action is None:
            ledger.end(agent, env.observe(agent), env.terminations[agent], env.truncations[agent])
        else:
            ledger.move(agent, env.observe(agent), action)
        env.step(action)
        ledger.pay(env.rewards.items() if action is not None else ())


def _replay_rounds(env, seed, rounds, ledger):
    observations, _ = env.reset(seed=seed)
    for actions in rounds:
        for agent, action in actions.items():
            ledger.move(agent, observations[agent], action)
        observations, rewards, terminated, truncated, _ = env.step(actions)
        ledger.pay(rewards.items())
        for agent in actions:
            if terminated[agent] or truncated[agent]:
                ledger.end(agent, observations[agent], terminated[agent], truncated[agent])


class PoolRecorder:
    """Notes what is sent to the newest pool, and replays each env alone in EnvPool's own interface."""

    def __init__(self, task, monkeypatch):
        self.task = task
        reset, step = MultiPlayerPool.reset, MultiPlayerPool.step

        def noting_reset(pool, seeds):
            self.seeds, self.actions = seeds, []
            return reset(pool, seeds)

        monkeypatch.setattr(MultiPlayerPool, "reset", noting_reset)
        monkeypatch.setattr(
            MultiPlayerPool, "step", lambda pool, sent: (self.actions.append(sent), step(pool, sent))[1]
        )

    def forget_finished(self):
        """A reset has done that."""

    def episodes(self):
        episodes = Counter()
        for game, seed in enumerate(self.seeds):
            env = envpool.make_gymnasium(self.task, num_envs=1, seed=seed, num_threads=1)
            ledger, is_over = Ledger(lambda seat, env=env: env.observation_space, episodes), False
            obs, info = env.reset()
            for sent in self.actions:
                actions = sent.reshape(len(self.seeds), -1)[game]
                for seat, action in (
                    () if is_over else zip(info.get("current_player", range(len(obs))), actions, strict=True)
                ):
                    ledger.move(int(seat), obs[seat], action)
                obs, rewards, (terminated,), (truncated,), info = env.step(actions.astype(np.int32))
                ledger.pay(enumerate(rewards))
                for seat in range(len(obs)) if (is_over := terminated or truncated) else ():
                    ledger.end(seat, obs[seat], terminated, truncated)
        return episodes


def raw_observation(spec, encoded):
    """Decodes a network's input that has not been normalised."""
    codec = spec.codec
    value = codec.unflatten(encoded[: codec.flat_space.shape[0]]) if spec.flat else codec.unpad(encoded)
    return value["observations"] if spec.sources else value
