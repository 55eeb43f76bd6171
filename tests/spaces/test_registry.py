import pickle
import subprocess
import sys

import gymnasium as gym
import pytest
from gymnasium.spaces import Dict, Discrete, Sequence

from rl_bridges import Codec, SpaceError, contains, register_space, validate


class Colour(gym.Space):
    names = ("red", "green", "blue")

    def contains(self, x):
        return x in self.names


def new_colour_class():
    return type("Shade", (Colour,), {})


def register(cls):
    register_space(
        cls,
        space=lambda s: Discrete(len(s.names)),
        encode=lambda s, v: s.names.index(v),
        decode=lambda s, i: s.names[i],
    )
    return cls


def test_an_unknown_space_can_be_checked_and_the_codec_shows_the_call():
    space = Dict(paint=Sequence(Colour()))
    assert contains(space, {"paint": ["red"]})
    with pytest.raises(SpaceError, match=r"obs\['paint'\]\[0\]: expected a value of Colour, found 'mud'"):
        validate(space, {"paint": ["mud"]})
    with pytest.raises(SpaceError, match=r"(?s)'paint\.\*'.*register_space\(Colour, space=.*spawned worker"):
        Codec(space, 2)


def test_a_registered_space_and_its_subclasses_encode_anywhere():
    subclass = type("Tint", (register(new_colour_class()),), {})
    codec = Codec(Sequence(subclass()), 2)
    assert codec.flatten(["blue"]).tolist() == [1, 0, 0, 0, 1, 0, 0, 0]
    assert codec.unpad(codec.pad(["green", "red"])) == ("green", "red")
    with pytest.raises(SpaceError, match=r"obs\[1\]: expected a value of Tint, found 'mud'"):
        codec.pad(["red", "mud"])


def test_the_registration_travels_in_a_pickled_codec():
    codec = Codec(register(new_colour_class())())
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).flatten('green'))"
    assert (
        subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(codec)).strip()
        == b"[0. 1. 0.]"
    )


def test_a_pickled_codec_keeps_its_layout_when_the_class_is_registered_anew():
    cls = register(new_colour_class())
    stored = pickle.dumps(Codec(cls()))
    register_space(cls, space=lambda s: Discrete(9), encode=lambda s, v: 0, decode=lambda s, i: "red")
    assert pickle.loads(stored).flatten("blue").tolist() == [0, 0, 1]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="subclass of gymnasium"):
        register(Colour())
    with pytest.raises(TypeError, match="space must be a function"):
        register_space(Colour, space=Discrete(3), encode=len, decode=len)
