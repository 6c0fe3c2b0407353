"""The command and the library offer all that they did. They may offer more."""

import pytest
from recorded import library, offered, positionals, stored

COMMANDS = stored("commands.json")
LIBRARY = stored("library.json")


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_takes_its_stored_flags_and_their_choices(line):
    found = offered(*line.split())
    for flag, choices in COMMANDS[line]["flags"].items():
        assert flag in found
        assert set(choices) <= set(found[flag]), flag


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_takes_as_many_arguments_as_it_did(line):
    found = [name for name in positionals(*line.split()) if name != "RECIPE"]
    assert len(found) == len(COMMANDS[line]["positionals"]), found


def test_the_library_has_its_stored_names_and_members():
    assert not LIBRARY.keys() - library().keys()


@pytest.mark.parametrize("name", [name for name in LIBRARY if LIBRARY[name].get("bases")])
def test_a_class_keeps_its_bases(name):
    assert set(LIBRARY[name]["bases"]) <= set(library()[name]["bases"])


@pytest.mark.parametrize("name", [name for name in LIBRARY if "parameters" in LIBRARY[name]])
def test_a_call_that_worked_still_means_the_same(name):
    found = library()[name]["parameters"]
    names = [parameter["name"] for parameter in found]
    wanted = LIBRARY[name]["parameters"]
    for place, old in enumerate(wanted):
        new = found[names.index(old["name"])]
        if "default" in old:
            assert new.get("default") == old["default"], old
        if old["kind"] == "KEYWORD_ONLY":
            assert new["kind"] in ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD"), old
        else:
            assert new["kind"] == old["kind"], old
            assert found[place] is new, old
    known = {parameter["name"] for parameter in wanted}
    for new in found:
        assert new["name"] in known or "default" in new or new["kind"].startswith("VAR"), new


def test_a_fast_path_is_declared_as_the_manual_shows():
    from halfstep.runtime.paths import FastPath, compilable

    fused = FastPath("fused attention")

    @compilable
    def forward(x):
        return -x if fused.is_on else x

    assert forward(1) == 1
