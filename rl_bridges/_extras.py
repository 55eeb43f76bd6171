"""Defines the error for an optional dependency that is not installed."""

from importlib.util import find_spec


def require_extra(extra: str, *modules: str) -> None:
    """Raises an ImportError that gives the install command unless all `modules` are installed."""
    for module in modules:
        if find_spec(module) is None:
            raise ImportError(
                f'{module} is not installed. Install it with: pip install "rl-bridges[{extra}]"', name=module
            )
