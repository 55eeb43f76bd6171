import os

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["OMP_NUM_THREADS"] = "1"
