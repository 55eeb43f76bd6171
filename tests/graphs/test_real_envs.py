"""job-shop-lib and highway-env need keywords, and no adapter."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary
from job_shop_lib.benchmarking import load_benchmark_instance
from job_shop_lib.graphs import build_disjunctive_graph
from job_shop_lib.reinforcement_learning import SingleJobShopGraphEnv
from tianshou.env import DummyVectorEnv

import tianshou_ext
from examples import job_shop
from rl_bridges import Codec, ExportedPolicy, LegalList, diagnose, roles
from rl_bridges.cli.main import main
from rl_bridges.cli.suggestions import suggested_roles
from rl_bridges.roles import Adjacency, Edges, Rows
from rl_bridges.spaces.codec import plan_of
from tests.export.support import tianshou_actions
from tests.packed.support import algorithm_for


def ft06():
    return SingleJobShopGraphEnv(
        build_disjunctive_graph(load_benchmark_instance("ft06")), ["duration", "is_ready"]
    )


def highway():
    return gym.make("highway_env:highway-fast-v0", config={"vehicles_count": 2, "duration": 4})


def shown(target, capsys):
    assert main(["show", target]) == 0
    return eval(capsys.readouterr().out.split("roles=")[1], vars(roles).copy())


def test_show_finds_the_edges_and_keeps_jobs_and_machines_apart(capsys):
    assert shown(f"{__name__}:ft06", capsys) == {
        "rows_of_jobs": Rows("jobs"),
        "rows_of_machines": Rows("machines"),
        "rows_of_36": Rows("operations"),
        "edge_index": Edges("rows_of_36"),
    }


def test_show_finds_the_presence_column(capsys):
    assert shown(f"{__name__}:highway", capsys) == {"rows_of_5": Rows("", used="[:, 0]")}


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Box(0, np.float32([9, 9, *[1, 5, 7] * 4])), {"rows_of_4": Rows("[2:]", columns=3)}),
        (Box(0, 1, (14,)), {}),
        (
            Dict(jobs=Box(0, 1, (6, 2)), machines=Box(0, 1, (4, 2)), fits=MultiBinary((6, 4))),
            {
                "rows_of_6": Rows("jobs"),
                "rows_of_4": Rows("machines"),
                "fits": Adjacency("rows_of_6", "rows_of_4"),
            },
        ),
        (
            Dict(node_places=Box(0, 1, (6, 2)), node_loads=Box(0, 1, (6, 3)), removed=MultiBinary(6)),
            {"rows_of_6": Rows("node_loads", "node_places", removed="removed")},
        ),
    ],
)
def test_suggestions_fit_their_space(space, expected):
    assert suggested_roles(plan_of(Codec(space))) == expected
    assert Codec(space, roles=expected).roles == expected


def test_the_doctor_plays_legal_jobs():
    report = diagnose(ft06, spaces={"action_mask": job_shop.SPACES["action_mask"]}, checks=[])
    assert "crash" in report.passed


def test_a_disjunctive_graph_is_stored_as_its_edges():
    own = {"operation": Rows("operations", removed="removed_nodes[:-2]"), "edge_index": Edges("operation")}
    envs = tianshou_ext.use_spaces(
        DummyVectorEnv([ft06]), roles=own, action_mask=job_shop.SPACES["action_mask"]
    )
    collector = tianshou_ext.BatchedCollector(algorithm_for(envs), envs)
    stats = collector.collect(n_episode=1, reset_before_collect=True)
    assert (stats.lens, stats.returns <= -55) == (36, True)  # which is the optimum
    assert envs.observation_space[0].shape[0] < 1000


def test_a_job_shop_policy_is_exported_for_larger_shops(tmp_path):
    envs = tianshou_ext.use_spaces(DummyVectorEnv([lambda: job_shop.make_env(0)]), **job_shop.SPACES)
    policy = algorithm_for(envs).policy
    tianshou_ext.BatchedCollector(policy, envs).collect(n_episode=1, reset_before_collect=True)
    tianshou_ext.export_policy(policy, tmp_path)
    exported = ExportedPolicy(tmp_path, action_mask=job_shop.SPACES["action_mask"])
    served = job_shop.schedules_of(exported.batch, 2, 10, 5)
    live = job_shop.schedules_of(lambda *step: tianshou_actions(policy, envs.bridge, *step), 2, 10, 5)
    assert [one.makespan() for one in served] == [one.makespan() for one in live]
    larger = tianshou_ext.use_spaces(DummyVectorEnv([lambda: job_shop.make_env(0, 10, 5)]), like=envs)
    assert (
        tianshou_ext.BatchedCollector(policy, larger).collect(n_episode=1, reset_before_collect=True).lens
        == 50
    )


def test_absent_cars_are_no_items_and_unavailable_moves_are_never_chosen():
    keywords = {
        "roles": {"car": Rows("", used="[:, 0]")},
        "action_mask": LegalList("env.get_available_actions"),
    }
    envs = tianshou_ext.use_spaces(DummyVectorEnv([highway]), **keywords, normalize=True)
    envs.seed(0)
    actor, (encoded, _) = algorithm_for(envs).policy.actor, envs.reset()
    env = envs.venv.workers[0].env.unwrapped
    assert np.flatnonzero(encoded[0]["mask"]).tolist() == sorted(env.get_available_actions())
    _, items = actor.encoder.net.encode(encoded[0]["obs"][None])
    assert items.mask("car").tolist() == [[True, True, True, False, False]]
