"""Suggests a line of code for each finding."""

FACTORY = (
    "env_fn = lambda: MyEnv(...)  # open files, locks and simulators inside the env, not around the factory"
)
SHARED_ENV = "env_fn = lambda: MyEnv(...)  # build the env inside the factory, not `lambda: env`"
SORT_KEYS = "env = rl_bridges.wrappers.SortKeys(env)"
SORT_SETS = (
    "for name in sorted(names): ...  # never iterate over a set, or use hash(), to build a space or a state"
)
CHARSET = "Text(max_length, charset=string.ascii_letters + string.digits)  # a str keeps its order"
SEEDING = (
    "super().reset(seed=seed)  # first in reset(); then rebuild all state, drawing only from self.np_random"
)
GLOBAL_GENERATOR = (
    "value = self.np_random.uniform(low, high)  # the env's own generator, seeded by super().reset(seed=seed)"
)
ISOLATION = (
    "self.state = ...  # in __init__: keep nothing that changes in a class attribute, a global or a finaliser"
)
COPY = "return copy.deepcopy(obs), reward, terminated, truncated, copy.deepcopy(info)"
COPY_FINAL = (
    "self.obs = np.zeros(...)  # in reset(): make a new array, and leave the one that step() returned"
)
COPY_FINAL_INFO = 'info["final_obs"][i] = copy.deepcopy(obs)  # before sub-env i is reset'
MASK = "mask = np.zeros(self.action_space.n, np.int8)  # one entry for each choice, and 1 where it is legal"
KEYWORDS = "use_spaces(..., **spaces)  # training would raise this: correct the keywords, or the env"
RESHAPE = (
    "env = gymnasium.wrappers.TransformObservation(env, convert, target_space)  # with a convert() of yours"
)

_ROBOSUITE_ENV = "env = rl_bridges.compat.robosuite.make_env(task, **robosuite_kwargs)"
_ROBOSUITE_RENDERING = "rl_bridges.compat.robosuite.fix_rendering()  # in the factory, before robosuite.make"

BASICS = {
    "": "return MyEnv(...)  # from the factory: a subclass of gymnasium.Env",
    "reset()": "return obs, {}  # from reset(self, *, seed=None, options=None)",
    "step()": "return obs, reward, terminated, truncated, info",
    "metadata": 'metadata = {"render_modes": []}',
    "observation_space": "self.observation_space = gymnasium.spaces.Box(low, high, shape)",
    "action_space": "self.action_space = gymnasium.spaces.Discrete(n)",
    "reward": "reward = float(reward)  # and finite",
    "terminated": "terminated = bool(terminated)",
    "truncated": "truncated = bool(truncated)",
    "info": "info = {}",
}
VECTOR_BASICS = BASICS | {
    "reward": "reward = np.asarray(reward, np.float64).reshape(self.num_envs)  # and finite",
    "terminated": "terminated = np.asarray(terminated, bool).reshape(self.num_envs)",
    "truncated": "truncated = np.asarray(truncated, bool).reshape(self.num_envs)",
}


def for_value(path: str, what: str, expected: str, is_nan: bool) -> str:
    if is_nan:
        return f"{path} = np.nan_to_num({path})  # better, guard the operation that makes the NaN"
    if what == "dtype":
        return f"{path} = {path}.astype(np.{expected.split()[0]})"
    if what == "shape":
        return f"{path} = np.reshape({path}, {expected})  # or declare the shape that it has"
    if what == "bounds":
        return f"{path} = np.clip({path}, low, high)  # or declare wider bounds"
    if what == "keys":
        expected = "declared_keys" if expected.endswith(" more]") else expected
        return f"{path} = {{key: {path}[key] for key in {expected}}}  # or declare the keys that it has"
    return f"rl_bridges.validate(self.observation_space, obs)  # in step(), until {path} is {expected}"


def for_alignment(packages: frozenset[str], is_vector: bool) -> str:
    if is_vector and "stable_baselines3" in packages:
        return "venv = rl_bridges.compat.sb3.VecAlignObservation(venv, target_space)"
    return "env = rl_bridges.wrappers.AlignObservation(env, target_space)" + "  # on each sub-env" * is_vector


def for_autoreset(observed: str) -> str:
    mode = observed.upper().replace("-", "_")
    return f'self.metadata = {{**self.metadata, "autoreset_mode": gymnasium.vector.AutoresetMode.{mode}}}'


def for_failure(place: str, hung: bool, seed: int) -> str:
    where = f"repair {place}; " if place else ""
    slow = "; if the call is only slow, raise the timeout" if hung else ""
    return (
        f"env = env_fn(); env.reset(seed={seed})  # {where}step it with sampled actions to see it again{slow}"
    )


def for_an_illegal_action(otherwise: str) -> str:
    return (
        'SPACES = {"action_mask": ...}  # if the env refuses illegal actions, pass --spaces FILE.py:SPACES\n'
        f"    or else: {otherwise}"
    )


def for_package(packages: frozenset[str], check: str, fix: str) -> str:
    """Prefers a ready-made repair, if the env comes from a package that has one."""
    if "robosuite" not in packages:
        return fix
    if check == "isolation":
        return _ROBOSUITE_RENDERING
    return _ROBOSUITE_ENV if check in ("basics", "values", "seeding", "global-generator") else fix
