"""Keywords for `--spaces`, as in `rl-bridges train TSP-v1 --spaces examples/roles.py:TSP --out runs/tsp`."""

from rl_bridges.roles import IndexOf, Rows

TSP = {
    "roles": {
        "cities": Rows("coordinates"),  # each row of this array is one item
        "position": IndexOf("cities"),  # this number names one of them
        "trajectory": IndexOf("cities"),  # and each of these, so the policy knows where the tour began
    },
    "action_roles": IndexOf("cities"),
}

KNAPSACK = {
    "roles": {"items": Rows("weights", "values", "packed_items")},
    "action_roles": IndexOf("items"),
}
