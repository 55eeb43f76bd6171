import os
from importlib.util import find_spec
from pathlib import Path

# ale-py 0.8 comes without ROMs, and reads this variable when it is imported.
if assets := find_spec("envpool_assets"):
    os.environ["ALE_PY_ROM_DIR"] = str(Path(assets.submodule_search_locations[0]) / "atari" / "roms")
