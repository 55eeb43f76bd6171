"""The roles and masks of both life-cycle tests. A depot's action must name a stocked shelf, unless free."""

import numpy as np
from gymnasium.spaces import Dict

from rl_bridges.nn import SpaceEncoder
from rl_bridges.roles import Ignore, IndexOf, Rows
from rl_bridges.spaces.codec import root_of
from rl_bridges.spaces.packed.packer import as_padded
from rl_bridges.spaces.packed_batches import read_packed
from rl_bridges.spaces.ragged import is_packed
from tests.life_cycle import SHELVES, Reference
from tests.spaces.catalogue import MAX_LEN

CHOICES = ["free", "mask", "info mask", "pointer"]


def can_choose(source, roles, choice):
    return (choice, roles) != ("pointer", "no roles") and not ("pool" in source and choice == "info mask")


def roles_of(case):
    if case["roles"] == "no roles":
        return None
    if "pool" in case["source"]:
        return {"goods": Rows("weights", "values", "action_mask")}
    return {"rack": Rows("shelves", used="stocked"), "picked": IndexOf("rack")}


def keywords_of(case):
    choice = case["choice"]
    if "pool" in case["source"]:
        mask, pointer = False if choice == "free" else None, IndexOf("goods")
    else:
        mask = {"mask": "obs.stocked", "info mask": None}.get(choice, False)
        pointer = IndexOf("rack", start=-1)
    action_roles = pointer if choice == "pointer" else {}
    return {"roles": roles_of(case), "action_mask": mask, "action_roles": action_roles}


def info_of(observation):
    return {"action_mask": observation["stocked"]} if "stocked" in observation else {}


def is_legal(observation, action):
    """Where nothing is legal, anything goes."""
    mask, start = (
        (observation["stocked"], -1) if "stocked" in observation else (observation["action_mask"], 0)
    )
    return bool(mask[action - start] or not mask.any())


def network_space(case, space):
    return (
        Dict(action_mask=SHELVES["stocked"], observations=space) if case["choice"] == "info mask" else space
    )


def reference_for(case, space):
    flags = "stocked" if case["choice"] == "info mask" else None
    return Reference(space, case["normalize"] == "normalised", roles_of(case), flags)


def layout_keywords(layout):
    return {"layout": layout} | ({} if layout == "packed" else {"max_len": MAX_LEN})


def unpacked(batch, encoder):
    """Pads a packed batch that `encoder` got. `tests/packed` pins its bytes."""
    if not is_packed(batch):
        return batch
    codec = next(one for one in encoder.modules() if isinstance(one, SpaceEncoder)).codec
    root, packed = root_of(codec), read_packed(codec, batch)
    padded = as_padded(root, packed.values, packed.count, list(root.descendants()))
    if isinstance(codec.roles.get("action_mask"), Ignore):  # a pointer's mask follows the values
        padded["action_mask"] = np.array(list(map(list, packed.rest)))
    return padded
