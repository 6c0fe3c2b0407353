import pytest
import soundfile
from expect import refusal, succeed
from piper_voices import tiny_description, write_voice

from halfstep.recipes.vits.description import Description
from halfstep.recipes.vits.synthesizer import split_text

SILENT = ["--noise-scale=0", "--duration-noise=0"]


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    description = tiny_description(speakers=("ann", "bob", "0"))
    return write_voice(tmp_path_factory.mktemp("vits") / "voice", description)


@pytest.fixture
def speak(cli, voice, tmp_path):
    def samples(*flags, text="Hello there. It is 12."):
        succeed(cli, "speak", voice, text, "--out", tmp_path / "a.wav", *flags)
        return soundfile.read(tmp_path / "a.wav")[0].tolist()

    return samples


def test_the_description_is_read_as_it_was_written(voice):
    assert Description.read(voice) == tiny_description(speakers=("ann", "bob", "0"))


def test_the_seed_decides_the_speech_unless_the_noise_is_off(speak):
    assert speak("--seed=1") == speak("--seed=1") != speak("--seed=2")
    assert speak("--seed=1", *SILENT) == speak("--seed=2", *SILENT)
    assert len(speak("--seed=1", "--duration-noise=0")) == len(speak(*SILENT))


def test_a_lower_speed_takes_longer(speak):
    assert len(speak("--speed=0.2", *SILENT)) > 2 * len(speak(*SILENT))


def test_a_speaker_is_found_by_name_before_number(speak):
    assert speak() == speak("--speaker=ann") != speak("--speaker=bob") == speak("--speaker=1")
    assert speak("--speaker=0") == speak("--speaker=2") != speak()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--speaker=bop"], "bob"),
        (["Hi", "--vocoder=x"], "Leave out --vocoder"),
        (["Hi", "--speed=0"], "--speed must be"),
        (["zz ..."], "nothing that this model can speak"),
    ],
)
def test_what_cannot_be_spoken_is_refused(cli, voice, tmp_path, arguments, message):
    assert message in refusal(cli, "speak", voice, "--out", tmp_path / "a.wav", *arguments)


def test_missing_symbols_and_the_default_speaker_are_named(cli, voice, tmp_path):
    _, messages = succeed(cli, "speak", voice, "A quiz!", "--out", tmp_path / "a.wav")
    assert "no symbol for q z," in messages
    assert "Speaking as ann" in messages


@pytest.mark.parametrize(("text", "last"), [("a b c d, " * 200, ","), ("abc " * 500, " ")])
def test_a_long_sentence_is_split_at_a_pause_and_loses_nothing(text, last):
    front_end = tiny_description().front_end
    parts = [ids[2:-1:2] for ids in split_text(text, front_end)]
    assert max(map(len, parts)) <= 500
    assert {part[-1] for part in parts[:-1]} == {*front_end.ids[last]}
    whole = front_end.encode(list(text.strip()))[2:-1:2]
    assert [number for part in parts for number in part] == whole


def test_a_voice_that_was_not_imported_is_sent_to_import(cli, tmp_path):
    messages = refusal(cli, "speak", "en_US-john-medium", "Hi", "--out", tmp_path / "a.wav")
    assert "'halfstep import' makes a model of it" in messages
