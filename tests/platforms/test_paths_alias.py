"""``halfstep.runtime.paths``, which users import, acts on the same switches as ``fast_paths``."""

import torch

from halfstep.runtime import fast_paths, paths
from halfstep.runtime.paths import COMPILED, FastPath, compilable, listening, taking

CPU = torch.device("cpu")


def test_a_users_fast_path_is_seen_and_switched_by_the_engine():
    fused = FastPath("fused attention")
    with fast_paths.recording_offers() as offered:
        assert not fused.is_on
    assert offered == [fused]
    with fast_paths.enabled(frozenset({"fused attention"})):
        assert fused.is_on


def test_a_user_can_see_and_switch_halfsteps_fast_paths():
    with listening() as offered:
        assert compilable(abs)(-1) == 1
    assert offered == [COMPILED]
    with taking(frozenset({COMPILED.name})):
        assert fast_paths.COMPILED.is_on


def test_assigning_the_device_types_has_an_effect(monkeypatch):
    assert not paths.are_tried(CPU)
    monkeypatch.setattr(paths, "TRIED_ON", paths.TRIED_ON | {"cpu"})
    assert paths.are_tried(CPU)
    assert fast_paths.are_allowed(CPU)


def test_a_user_can_judge_a_path_as_the_engine_does():
    assert paths.objection(error=0.0, tolerance=0.01, speedup=2.0) is None
    reason = paths.objection(error=0.5, tolerance=0.01, speedup=2.0)
    assert paths.refusal("mine", reason).startswith("Going on without mine: the result is off by")
