"""Well-known corpora and toolkits' manifests, in the layouts in which they are downloaded."""

import json

import pytest
from corpus_files import json_lines, write

from halfstep import UsageError
from halfstep.data.corpus.layouts.detect import read_corpus

GATE = "shut the gate"
TEA = "it's tea time"


def fleurs_row(name, text):
    letters = " ".join(text.replace(" ", "|") + "|")
    return f"7\t{name}.wav\t{text.capitalize()}.\t{text}\t{letters}\t8000\tFEMALE\n"


def libritts_clip(split, speaker, text):
    chapter = f"LibriTTS/{split}/{speaker}/7/{speaker}_7"
    return {
        f"{chapter}_0_0.wav": 1,
        f"{chapter}_0_0.normalized.txt": text,
        f"{chapter}_0_0.original.txt": "2",
        f"{chapter}.trans.tsv": f"{speaker}_7_0_0\t2\t{text}",
        f"{chapter}.book.tsv": f"{speaker}_7_0_0\t2\t{text}\ttrue\t0\t1\t3",
    }


def ted_talk(folder, name, text):
    gap = f"{name} 1 inter_segment_gap 0 0.5 <o,,unknown> ignore_time_segment_in_scoring"
    line = f"{name} 1 {name}_speaker 0.5 1.5 <o,f0,male> {text}"
    return {
        f"{folder}/sph/{name}.wav": 2,
        f"{folder}/stm/{name}.stm": f";; a talk\n{gap}\n{line}\n",
    }


# Each corpus's files, and its utterances' text, speaker and split.
CORPORA = {
    "LibriTTS": (
        libritts_clip("train-clean-100", "11", GATE)
        | libritts_clip("train-clean-100", "12", GATE)
        | libritts_clip("dev-clean", "21", TEA)
        | {
            "LibriTTS/speakers.tsv": "READER\tGENDER\tSUBSET\tNAME\n11\tF\ttrain-clean-100\tMira",
            "LibriTTS/reader_book.tsv": "11\t7",
            "LibriTTS/eval_sentences10.tsv": "1\tHello there.",
            "LibriTTS/SPEAKERS.txt": "; ID | SEX\n11 | F",
        },
        [
            (TEA, "21", "dev-clean"),
            (GATE, "11", "train-clean-100"),
            (GATE, "12", "train-clean-100"),
        ],
    ),
    "FLEURS": (
        {
            "data/en_us/train.tsv": fleurs_row("101", GATE),
            "data/en_us/dev.tsv": fleurs_row("102", TEA),
            "data/en_us/audio/train/101.wav": 1,
            "data/en_us/audio/dev/102.wav": 1,
            "data/en_us/audio/dev.tar.gz": "",
        },
        [(TEA, None, "dev"), (GATE, None, "train")],
    ),
    "MLS": (
        {
            "mls_dutch/metainfo.txt": "SPEAKER | GENDER | PARTITION\n5 | F | train",
            "mls_dutch/train/transcripts.txt": f"5_9_000000\t{GATE}\n",
            "mls_dutch/train/segments.txt": "5_9_000000\thttp://books/a_64kb.mp3\t1.5\t2.5\n",
            "mls_dutch/train/limited_supervision/1hr/0/handles.txt": "5_9_000000\n",
            "mls_dutch/train/audio/5/9/5_9_000000.flac": 1,
            "mls_dutch/test/transcripts.txt": f"6_8_000000\t{TEA}\n",
            "mls_dutch/test/audio/6/8/6_8_000000.flac": 1,
        },
        [(TEA, "6", "test"), (GATE, "5", "train")],
    ),
    "AISHELL": (
        {
            "data_aishell/transcript/aishell_transcript_v0.8.txt": "W1 关上  大门\nW2 喝茶\n",
            "data_aishell/wav/train/S0002/W1.wav": 1,
            "data_aishell/wav/dev/S0724/W2.wav": 1,
            "resource_aishell/lexicon.txt": "大门 d a4 m en2",
        },
        [("喝茶", "S0724", "dev"), ("关上  大门", "S0002", "train")],
    ),
    "AISHELL-3": (
        {
            "train/content.txt": "SSB00050001.wav\t喝 he1 茶 cha2\n",
            "train/label_train-set.txt": "SSB00050001|he1 cha2 $|喝茶$",
            "train/wav/SSB0005/SSB00050001.wav": 1,
        },
        [("喝茶", "SSB0005", "train")],
    ),
    "TED-LIUM 1": (
        ted_talk("train", "Mira", "shut the(2) gate (Mira-0.5-1.5-F0_F-S27)")
        | ted_talk("test", "Odel", "it 's tea time"),
        [(TEA, "Odel_speaker", "test"), (GATE, "Mira_speaker", "train")],
    ),
    "TED-LIUM 3": (
        ted_talk("TEDLIUM_release-3/data", "Mira", GATE)
        | ted_talk("TEDLIUM_release-3/legacy/train", "Mira", GATE)
        | ted_talk("TEDLIUM_release-3/legacy/dev", "Odel", TEA)
        | ted_talk("TEDLIUM_release-3/speaker-adaptation/train", "Mira", GATE),
        [(TEA, "Odel_speaker", "dev"), (GATE, "Mira_speaker", "train")],
    ),
    "Common Voice's spontaneous speech": (
        {
            "ss-corpus-en.tsv": "client_id\taudio_file\tprompt\ttranscription\tsplit\n"
            f"c1\ta.wav\tWhat now?\t{GATE}\ttrain",
            "ss-reported-audios-en.tsv": "client_id\taudio_file\treason\nc1\tb.wav\tnoise",
            "audios/a.wav": 1,
        },
        [(GATE, "c1", "train")],
    ),
    "WeNet": (
        {
            "data/train/data.list": json_lines({"key": "u", "wav": "raw/a.wav", "txt": GATE}),
            "data/raw/a.wav": 1,
        },
        [(GATE, None, "train")],
    ),
    "fairseq": (
        {
            "train.tsv": "flac\nx/a.wav\t8000\n",
            "train.wrd": f"{GATE}\n",
            "valid.tsv": "flac\nx/b.wav\t8000\n",
            "valid.ltr": "i t ' s | t e a | t i m e |\n",
            "dict.ltr.txt": "| 6\nt 5",
            "flac/x/a.wav": 1,
            "flac/x/b.wav": 1,
        },
        [(GATE, None, "train"), (TEA, None, "valid")],
    ),
    "SpeechBrain's CSV": (
        {"train.csv": f"ID,duration,wav,spk_id,wrd\nu,1,$data_root/x/a.wav,s,{GATE}", "x/a.wav": 1},
        [(GATE, "s", "train")],
    ),
    "SpeechBrain's JSON": (
        {"dev.json": json.dumps({"u": {"wav": "{data_root}/a.wav", "words": GATE}}), "a.wav": 1},
        [(GATE, None, "dev")],
    ),
    "a transcript file beside the audio's folder": (
        {"README.txt": "Read me.", "transcript.txt": f"a {GATE}", "wav/a.wav": 1},
        [(GATE, None, None)],
    ),
}


@pytest.mark.parametrize("name", CORPORA)
def test_a_corpus_is_read_from_its_root(tmp_path, name):
    files, expected = CORPORA[name]
    corpus = read_corpus(write(tmp_path, files))
    assert [(u.text, u.speaker, u.split) for u in corpus.utterances] == expected
    assert all(u.audio.path.is_file() for u in corpus.utterances)
    assert not corpus.problems
    assert corpus.readings


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"train.tsv": fleurs_row("101", GATE), "audio/train.tar.gz": ""}, "still packed"),
        ({"transcript/aishell_transcript_v0.8.txt": "W1 x", "wav/S1.tar.gz": ""}, "still packed"),
        ({"train.tsv": "/data\na.wav\t8000"}, "counts samples"),
        ({"train.tsv": ".\na.wav\t8000\nb.wav\t8000", "train.wrd": GATE}, "cannot be paired"),
        ({"wav.scp": "u dump/data_wav.ark:12", "text": "u x"}, "archives with offsets"),
        ({"en/train.tsv": "", "fr/train.tsv": "", "en/a.wav": 1}, r"several corpora \(en, fr\)"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_true_cause(tmp_path, files, cause):
    with pytest.raises(UsageError, match=cause):
        read_corpus(write(tmp_path, files))


def test_a_placeholder_that_leads_nowhere_is_explained(tmp_path):
    [problem] = read_corpus(
        write(tmp_path, {"list.csv": "wav,wrd\n$data_root/gone.wav,x"})
    ).problems
    assert "$data_root stands for a folder" in problem.cause


def test_speechbrains_segments_count_samples(tmp_path):
    entries = {"u": {"wav": {"file": "a.wav", "start": 8000, "stop": 20000}, "words": GATE}}
    write(tmp_path, {"a.wav": 3, "list.json": json.dumps(entries)})
    [utterance] = read_corpus(tmp_path).utterances
    assert (utterance.audio.start, utterance.audio.end) == (1, 2.5)


def lhotse_cut(start, channel, supervision):
    sources = [{"type": "file", "channels": [0, 1], "source": "a.wav"}]
    recording = {"id": "r", "sources": sources, "duration": 9}
    return {
        "start": start,
        "channel": channel,
        "recording": recording,
        "supervisions": [supervision],
    }


def test_a_supervision_in_two_cuts_is_read_once_on_the_cuts_channel(tmp_path):
    supervision = {"id": "s", "duration": 2, "channel": [0, 1], "text": GATE, "language": "English"}
    first = lhotse_cut(0.1, 1, supervision | {"start": 2.2})
    second = lhotse_cut(3.3, 1, supervision | {"start": -1.0})
    write(tmp_path, {"cuts.jsonl": json_lines(first, second)})
    [utterance] = read_corpus(tmp_path / "cuts.jsonl").utterances
    assert utterance.audio.start == pytest.approx(2.3)
    assert (utterance.audio.channel, utterance.language) == (1, "English")


def test_one_split_of_aishell_finds_the_transcripts_above_it(tmp_path):
    files = {
        "transcript/aishell_transcript_v0.8.txt": "BAC009S0002W01 你 好\nBAC009S0724W01 再 见",
        "wav/train/S0002/BAC009S0002W01.wav": 1,
        "wav/dev/S0724/BAC009S0724W01.wav": 1,
    }
    corpus = read_corpus(write(tmp_path, files) / "wav/dev")
    assert [(u.text, u.speaker) for u in corpus.utterances] == [("再 见", "S0724")]
    assert not corpus.problems
