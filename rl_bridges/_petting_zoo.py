"""Recognises PettingZoo's own envs, which every consumer needs in a wrapper."""


def is_raw_petting_zoo(env: object) -> bool:
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(env).__mro__}
    # Tianshou's wrapper is an AECEnv too, but has spaces where PettingZoo has methods.
    is_theirs = bool(bases & {("pettingzoo", "AECEnv"), ("pettingzoo", "ParallelEnv")})
    return is_theirs and callable(getattr(env, "action_space", None))
