"""Defines a Collector that keeps data in columns from the envs to the buffer."""

import time
import warnings
from typing import Any

import gymnasium
import numpy as np
from tianshou.data import Collector, CollectStats, ReplayBuffer
from tianshou.data.buffer.buffer_base import MalformedBufferError
from tianshou.data.collector import DEFAULT_BUFFER_MAXSIZE, TCollectStats

from rl_bridges.bridge.observing.finite import require_finite
from rl_bridges.keywords import check_flags
from rl_bridges.pool.recipe import is_raw_pool
from rl_bridges.pool.scores import GameScores
from rl_bridges.spaces.formats import FORMAT, require_format
from tianshou_ext._columns import take, to_rows
from tianshou_ext._sub_envs import is_vector_env, known_observation_space, layers
from tianshou_ext._upstream import check_collector_class
from tianshou_ext._upstream.buffers import cut_running_episodes
from tianshou_ext.learner.buffers import VectorReplayBuffer
from tianshou_ext.learner.groups import GroupBuffers
from tianshou_ext.players.venv import PlayersVectorEnv
from tianshou_ext.pool.venv import EnvPoolVectorEnv
from tianshou_ext.runner.games import GamesLoop, buffers_by_group, check_buffer
from tianshou_ext.runner.interrupts import InterruptGate
from tianshou_ext.runner.loop import Lane, Progress, Rollout
from tianshou_ext.runner.pairings import check_pairing
from tianshou_ext.runner.sources import PoolSource, source_for
from tianshou_ext.runner.stats import GameCollectStats, note_games, summarize
from tianshou_ext.spaces.seats import SeatsVectorEnv
from tianshou_ext.spaces.venv import SpacesVectorEnv

_NEEDS_A_RESET = "Call reset() or reset_env() first, or pass reset_before_collect=True."


class BatchedCollector(Collector[TCollectStats]):
    """Is Tianshou's Collector, with the same arguments, data and statistics, and no per-env Python.

    `env` is an EnvPoolVectorEnv, a raw pool, `use_spaces` or VectorEnvNormObs around either, `use_spaces`
    around a PlayersVectorEnv, or any other Tianshou vector env, sync or async.

    Unless `exploration_noise` is given, it explores within a training step, and not outside one.

    After Ctrl-C or an exception the buffer is consistent, and `collect` works again.
    """

    _games: GamesLoop | None = None

    def __init__(
        self, policy: Any, env: Any, buffer: ReplayBuffer | None = None, *args: Any, **kwargs: Any
    ) -> None:
        check_collector_class(type(self))
        if is_raw_pool(env):
            env = EnvPoolVectorEnv(env)
        if not is_vector_env(env) and (not isinstance(env, gymnasium.Env) or hasattr(env, "__len__")):
            raise TypeError(
                f"env: expected a Tianshou vector env or an EnvPool pool, found {type(env).__name__}"
            )
        if isinstance(layers(env)[-1], PlayersVectorEnv) and not isinstance(env, SeatsVectorEnv):
            raise TypeError(
                f"Games go into use_spaces, and from there into the collector. Found {type(env).__name__}."
            )
        by_group, buffer = (buffer, None) if isinstance(buffer, GroupBuffers) else (None, buffer)
        if buffer is None:
            env_count = len(env) if is_vector_env(env) else 1
            buffer = VectorReplayBuffer(DEFAULT_BUFFER_MAXSIZE * env_count, env_count)
        if isinstance(env, SeatsVectorEnv):
            check_buffer(buffer, env)
        check_pairing(policy, env, buffer)
        if not args:
            check_flags(exploration_noise=kwargs.setdefault("exploration_noise", None))
        super().__init__(policy, env, buffer, *args, **kwargs)
        for layer in layers(self.env):
            if isinstance(layer, SpacesVectorEnv):
                layer.bridge.note_outer_wrappers(self.env)
        self._source = source_for(self.env)
        self._progress: Progress | None = None
        if isinstance(env, SeatsVectorEnv):
            self.buffer = by_group or buffers_by_group(buffer, env)
            self._games = GamesLoop(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value
            for name, value in vars(self).items()
            if name not in ("_source", "_progress", "_games")
        }
        source, progress = self._source, self._progress
        # A copy of a pool starts again from its seeds.
        goes_on = progress and not isinstance(source, PoolSource) and source.env is self.env
        lanes = (
            [(lane.ids, lane.obs, lane.info, lane.hidden) for lane in progress.lanes]
            if progress and goes_on
            else []
        )
        place = progress and (lanes, progress.needs_reset or not goes_on)
        return {
            "format": FORMAT,
            "attributes": state,
            "place": place,
            "source": vars(source) if goes_on else {},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(state, "collector")
        vars(self).update(state["attributes"])
        self._source, self._progress = source_for(self.env), None
        vars(self._source).update(state["source"])
        if isinstance(self.env, SeatsVectorEnv):
            self._games = GamesLoop(self)
            self._games.was_reset = True  # a copy of the games starts again from their seeds
        if state["place"]:
            lanes, needs_reset = state["place"]
            self._progress = Progress([Lane(*lane) for lane in lanes], None, needs_reset)

    def reset(
        self,
        reset_buffer: bool = True,
        reset_stats: bool = True,
        gym_reset_kwargs: dict[str, Any] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        if reset_buffer:
            # First, so that there is no episode to cut.
            self.reset_buffer()
        return super().reset(False, reset_stats, gym_reset_kwargs)

    def reset_env(self, gym_reset_kwargs: dict[str, Any] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Resets the envs. Their unfinished episodes end in the buffer as truncated."""
        if self._games:
            self._games.reset(gym_reset_kwargs or {})
            return np.zeros(0), np.zeros(0)  # most seats have seen nothing yet
        obs, info = self._restart_envs(gym_reset_kwargs or {})
        return to_rows(obs), to_rows(info)

    def close(self) -> None:
        super().close()
        if isinstance(self._source, PoolSource):
            self._source.adapter.close()
        self._progress = None

    def collect(
        self,
        n_step: int | None = None,
        n_episode: int | None = None,
        random: bool = False,
        render: float | None = None,
        reset_before_collect: bool = False,
        gym_reset_kwargs: dict[str, Any] | None = None,
    ) -> TCollectStats:
        """Collects `n_step` steps, rounded up to as many from each env, or exactly `n_episode` episodes.

        With games, `n_episode` counts those, and not their seats.
        """
        _check_amount(n_step, n_episode, 1 if self._games else self.env_num)
        if reset_before_collect:
            self.reset(reset_buffer=False, gym_reset_kwargs=gym_reset_kwargs)
        if self._games:
            return self._collect_games(self._games, n_step, n_episode, random, render)
        self._source.check_idle()
        if self._progress is None or self._source.env is not self.env:
            raise ValueError(_NEEDS_A_RESET)
        # A seed would start every episode alike.
        reset_options = {key: value for key, value in (gym_reset_kwargs or {}).items() if key != "seed"}
        if self._progress.needs_reset:
            self._restart_envs(reset_options, after_failure=True)

        games, finished_games = self._progress.games, self._progress.finished_games
        use_game_stats = games is not None and self.collect_stats_class is CollectStats
        stats: Any = GameCollectStats() if use_game_stats else self.collect_stats_class()
        started = time.perf_counter()
        with InterruptGate() as gate:
            rollout = Rollout(self, self._source, self._progress, stats, gate, random, render, reset_options)
            try:
                rollout.run(n_step, n_episode)
            except Exception as error:
                if not self.collect_step + rollout.step_count:
                    _suggest_use_spaces(error, self.env)
                raise
            finally:
                self.collect_step += rollout.step_count
                self.collect_episode += rollout.episode_count
        if n_episode:
            self.reset_env(reset_options)
        seconds = time.perf_counter() - started
        self.collect_time += seconds
        stats.set_collect_time(seconds)
        if games is not None:
            note_games(stats, finished_games)
            finished_games.clear()
        summarize(stats)
        if self.raise_on_nan_in_buffer and self.buffer.hasnull():
            counts = self.buffer.isnull().apply_values_transform(np.sum)
            raise MalformedBufferError(f"The buffer holds NaN or None. Their number in each field: {counts}")
        return stats

    def _collect_games(self, games: GamesLoop, n_step: Any, n_games: Any, random: bool, render: Any) -> Any:
        if not games.was_reset:
            raise ValueError(_NEEDS_A_RESET)
        has_hooks = self.get_on_step_hook() or self.get_on_episode_done_hook()
        if has_hooks or render or self.collect_stats_class is not CollectStats:
            raise ValueError("Games take no hooks, collect_stats_class or render. To watch, use play_match.")
        started = time.perf_counter()
        stats = games.collect(n_step, n_games, random)
        self.collect_step += stats.n_collected_steps
        self.collect_episode += stats.n_collected_episodes
        self.collect_time += (seconds := time.perf_counter() - started)
        stats.set_collect_time(seconds)
        stats.refresh_all_sequence_stats()
        return stats

    def _restart_envs(self, options: dict[str, Any], after_failure: bool = False) -> tuple[Any, Any]:
        if self._source.env is not self.env:
            self._source = source_for(self.env)
        source = self._source
        with InterruptGate() as gate:
            if self._progress is not None:
                self._progress.needs_reset = True
            if source.can_hang:
                gate.leave_ajar()
            obs, info = source.recover(options) if after_failure else source.reset(None, options)
            gate.close()
            require_finite(source.columns(obs), "obs")
            cut_running_episodes(self.buffer, self.env_num)
            lanes = [Lane(ids, take(obs, ids), take(info, ids)) for ids in source.lanes]
            self._progress = Progress(lanes, GameScores(self.env_num) if source.is_atari else None)
        return obs, info


def _suggest_use_spaces(error: Exception, env: Any) -> None:
    is_unencoded = isinstance(layers(env)[-1], EnvPoolVectorEnv) and not any(
        isinstance(layer, SpacesVectorEnv) for layer in layers(env)
    )
    if is_unencoded and isinstance(known_observation_space(env), gymnasium.spaces.Dict):
        error.add_note(
            "This pool has Dict observations, which Tianshou's Net cannot read. Wrap it in "
            "tianshou_ext.use_spaces, and use make_algorithm or SpaceNet(envs.codec)."
        )


def _check_amount(n_step: int | None, n_episode: int | None, env_count: int) -> None:
    if (n_step and n_episode) or (n_step or n_episode or 0) <= 0:
        raise ValueError(f"Expected one of n_step and n_episode, above zero; found {n_step=}, {n_episode=}.")
    if n_episode and n_episode != int(n_episode):
        raise ValueError(f"n_episode: expected a whole number, found {n_episode}")
    if n_step and n_step % env_count:
        message = f"{n_step=} is not a multiple of the {env_count} envs, so more steps are collected."
        warnings.warn(message, stacklevel=3)
    if n_episode and n_episode < env_count:
        warnings.warn(f"{n_episode=} is less than the {env_count} envs, so some stay idle.", stacklevel=3)
