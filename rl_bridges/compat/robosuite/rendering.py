"""Makes each robosuite renderer work in its own OpenGL context.

robosuite binds a context once, when it creates it. From then on it draws, reads and frees in whichever
context is current, which is another env's as soon as there are two, or after a hard reset.
"""

import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

_METHODS_THAT_CALL_GL = (
    "render",
    "read_pixels",
    "update_offscreen_size",
    "upload_texture",
    "_set_mujoco_context_and_buffers",
)

# GL contexts by the id of their renderer. Held from outside, a context is not part of its renderer's
# garbage cycle, whose finalisers run in any order, so it is still there when the renderer needs it.
_contexts: dict[int, Any] = {}
_bound = threading.local()  # .owner is the id of the renderer whose context is current in this thread
_fixed = False
_drawing_threads_pid: int | None = None  # the process in which Mesa may have started threads


def fix_rendering() -> None:
    """Repairs camera rendering for every robosuite or RoboCasa env in this process.

    Call it before you build the envs, and in each worker process: inside the env factory is right.
    It patches `robosuite.utils.binding_utils.MjRenderContext` and, unless it is set, sets
    `LP_NUM_THREADS=0`. Calling it again does nothing.
    """
    global _fixed, _drawing_threads_pid
    if _fixed:
        return
    if find_spec("robosuite") is None:
        raise ImportError(
            'robosuite is not installed. Install it with: pip install robosuite "mujoco<4" h5py "numpy<2"',
            name="robosuite",
        )
    from robosuite.utils.binding_utils import MjRenderContext

    # AsyncVectorEnv builds one env and then forks. The threads of Mesa's software renderer do not survive
    # that, and each worker would wait for them for ever.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    if any(f"robosuite.renderers.context.{name}_context" in sys.modules for name in ("egl", "osmesa")):
        _drawing_threads_pid = os.getpid()

    for name in _METHODS_THAT_CALL_GL:
        setattr(MjRenderContext, name, _in_own_context(getattr(MjRenderContext, name)))
    MjRenderContext.__init__ = _without_collection(_refusing_dead_threads(MjRenderContext.__init__))
    MjRenderContext.__del__ = _freeing_in_own_context(MjRenderContext.__del__)
    for earlier in gc.get_objects():
        if issubclass(type(earlier), MjRenderContext) and hasattr(earlier, "gl_ctx"):
            _contexts[id(earlier)] = earlier.gl_ctx
    _fixed = True


def _bind(owner: int) -> None:
    # Noted first: a collection between these two lines then restores the right context.
    _bound.owner = owner
    _contexts[owner].make_current()


def _in_own_context(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def bound_method(renderer: Any, *args: Any, **kwargs: Any) -> Any:
        _contexts[id(renderer)] = renderer.gl_ctx
        _bind(id(renderer))
        return method(renderer, *args, **kwargs)

    return bound_method


def _refusing_dead_threads(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def guarded(*args: Any, **kwargs: Any) -> None:
        global _drawing_threads_pid
        if _drawing_threads_pid not in (None, os.getpid()):
            raise RuntimeError(
                "This process was forked from one that had rendered with threads, so rendering here would "
                'hang. Start the workers with AsyncVectorEnv(..., context="spawn").'
            )
        if os.environ.get("LP_NUM_THREADS") != "0":
            _drawing_threads_pid = os.getpid()
        constructor(*args, **kwargs)

    return guarded


def _without_collection(constructor: Callable[..., None]) -> Callable[..., None]:
    """Freeing an EGL context resets the thread's choice of API, which must not happen mid-creation."""

    @functools.wraps(constructor)
    def uninterrupted(*args: Any, **kwargs: Any) -> None:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            constructor(*args, **kwargs)
        finally:
            if was_enabled:
                gc.enable()

    return uninterrupted


def _freeing_in_own_context(finaliser: Callable[[Any], None]) -> Callable[[Any], None]:
    """The collector may run this in the middle of another renderer's work, so it puts that one back."""

    @functools.wraps(finaliser)
    def free(renderer: Any) -> None:
        owner, previous = id(renderer), getattr(_bound, "owner", None)
        if not hasattr(renderer, "con"):  # its constructor failed, or it is freed already
            _contexts.pop(owner, None)
            return
        # Binding fails at exit, once EGL has shut down and has freed everything itself.
        with contextlib.suppress(Exception):
            _bind(owner)
        try:
            finaliser(renderer)
        finally:
            _contexts.pop(owner, None)
            _bound.owner = None
            if previous is not None and previous in _contexts:
                with contextlib.suppress(Exception):
                    _bind(previous)

    return free
