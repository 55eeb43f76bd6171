"""The roles of both life-cycle tests."""

from rl_bridges.roles import IndexOf, Rows


def roles_of(case):
    if case["roles"] == "no roles":
        return None
    if "pool" in case["source"]:
        return {"goods": Rows("weights", "values", "action_mask")}
    return {"rack": Rows("shelves", used="stocked"), "picked": IndexOf("rack")}
