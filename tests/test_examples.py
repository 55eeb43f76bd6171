import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def run_example(module, iterations, out, typed="", options=()):
    command = [sys.executable, "-m", module, "--iterations", str(iterations), "--out", out, *options]
    return subprocess.check_output(
        command, input=typed, text=True, cwd=Path(__file__).parents[1], timeout=280
    )


@pytest.mark.parametrize("example", ["rllib_tsp", "tianshou_tsp"])
def test_a_tour_example_soon_halves_a_random_tour_and_draws_its_own(example, tmp_path):
    printed = run_example(f"examples.{example}", 16, tmp_path / "tours.png")
    trained, nearest = map(float, re.search(r"Tour length (\S+), against (\S+) ", printed).groups())
    # Of 20 uniform cities, the best tour averages 3.84, the nearest neighbour's 4.50, and a random one 10.4.
    assert 3.8 < trained < 5.2
    assert nearest == pytest.approx(4.5, abs=0.06)
    assert (tmp_path / "tours.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("framework", ["rllib", "tianshou"])
def test_a_job_shop_example_plays_whole_schedules_of_both_sizes_and_draws_them(framework, tmp_path):
    printed = run_example(
        f"examples.{framework}_job_shop", 1, tmp_path / "shop.png", options=["--instances", "2"]
    )
    for size in ("6x6", "10x5"):
        policy, rule = map(float, re.search(rf"{size}: policy (\S+), SPT (\S+),", printed).groups())
        assert 0.8 * rule < policy < 2 * rule  # it is all but untrained
    assert (tmp_path / "shop.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("framework", ["rllib", "tianshou"])
def test_a_connect_four_example_soon_beats_random_play_and_plays_the_user(framework, tmp_path):
    typed = "left\n" + "1\n2\n3\n4\n5\n6\n7\n" * 9
    printed = run_example(f"examples.{framework}_connect_four", 6, tmp_path / "policy", typed)
    assert int(re.search(r"random player: (\d+) wins", printed)[1]) > 130
    assert "Choose one of 1, 2" in printed and re.search("You win|You lose|a draw", printed)


HOME_AND_ADDRESS = """
import os, ray
from ray._common.usage import usage_lib
from ray.rllib.algorithms.ppo import PPOConfig

ray.init(address="local", num_cpus=1, include_dashboard=False)
PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0).build_algo()
usage_lib.get_cloud_from_metadata_requests = lambda: "asked"
config_file = os.path.expanduser("~/ray_bootstrap_config.yaml")
cloud = usage_lib.get_cluster_config_to_report(config_file).cloud_provider
print("found", ray.util.get_node_ip_address(), cloud, usage_lib._usage_stats_report_url())
"""


def test_a_local_ray_has_no_reason_to_call_out_and_leaves_the_home_folder_alone(tmp_path):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "script.py").write_text(HOME_AND_ADDRESS)
    env = {name: value for name, value in os.environ.items() if "RAY_" not in name}
    env |= {"HOME": str(home), "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "examples.local_ray", "script"]
    printed = subprocess.check_output(command, text=True, cwd=tmp_path, env=env, timeout=280)
    assert "found 127.0.0.1 None http://127.0.0.1:9" in printed
    assert list(home.iterdir()) == []
