"""Which utterances are for training, development and testing."""

import pytest
from corpus_files import json_lines, write

from halfstep import UsageError
from halfstep.data.audio.source import Source
from halfstep.data.corpus.holdout import hold_out
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.corpus.layouts.splits import CorpusReader
from halfstep.data.corpus.records import Utterance
from halfstep.data.corpus.split_names import split_kind


def test_splits_come_from_file_names_or_a_column(tmp_path):
    write(tmp_path, {"train.csv": "path,text\na,x", "test.tsv": "path\ttext\nb\ty"})
    write(tmp_path, {"all/l.csv": "path,text,split\nq,x,Train\nr,y,validation\ns,z,test"})
    train, dev = CorpusReader().training([tmp_path, tmp_path / "all/l.csv"])
    assert [u.id for u in train.utterances] == ["a", "q"]
    assert [u.id for u in dev.utterances] == ["r"]
    assert [u.id for u in CorpusReader().split([tmp_path], "test", or_all=True).utterances] == ["b"]
    assert [u.id for u in CorpusReader().training([tmp_path / "test.tsv"])[0].utterances] == ["b"]
    with pytest.raises(UsageError, match="no split 'dev'"):
        CorpusReader().split([tmp_path], "dev", or_all=False)


def test_librispeech_splits_count_only_below_the_given_folder(tmp_path, capsys):
    chapter = "LibriSpeech/test-other/7/9/"
    write(tmp_path, {chapter + "7-9.trans.txt": "7-9-0 HI THERE\n", chapter + "7-9-0.flac": ""})
    [utterance] = read_corpus(tmp_path).utterances
    assert utterance == Utterance(
        "7-9-0", Source(tmp_path / chapter / "7-9-0.flac"), "HI THERE", "7", "test-other"
    )
    assert CorpusReader().training([tmp_path])[0].utterances == [utterance]
    assert "only test-other, so that is trained on" in capsys.readouterr().err
    write(tmp_path, {"LibriSpeech/dev-clean/1/2/1-2.trans.txt": "1-2-0 HI\n"})
    with pytest.raises(UsageError, match="no training split, only dev-clean, test-other"):
        CorpusReader().training([tmp_path])
    assert CorpusReader().training([tmp_path / "LibriSpeech/test-other"])[0].utterances


def test_only_whole_words_name_a_kind_of_split():
    names = ["an4_test", "train-clean-100", "validation", "validated", "latest", "devices"]
    assert list(map(split_kind, names)) == ["test", "train", "dev", None, None, None]


@pytest.mark.parametrize("speakers", [1, 50])
def test_holding_out_ignores_order_and_keeps_speakers_apart(speakers):
    utterances = [Utterance(str(i), None, "", f"s{i % speakers}") for i in range(500)]
    train, dev = hold_out(utterances)
    assert 25 <= len(dev) <= 30
    assert len(train) + len(dev) == 500
    assert set(hold_out(utterances[::-1])[1]) == set(dev)
    are_apart = {u.speaker for u in train}.isdisjoint(u.speaker for u in dev)
    assert are_apart == (speakers > 1)


@pytest.mark.parametrize("rows", [1, 5000], ids=["short", "long"])
def test_a_bad_row_is_named_with_its_own_split_and_a_malformed_one_with_any(tmp_path, rows):
    good = [{"path": f"{n}.wav", "text": "x", "split": "train"} for n in range(rows)]
    test = [{"path": "t.wav", "text": text, "split": "test"} for text in ("y", 7)]
    listing = write(tmp_path, {"l.jsonl": json_lines(*test, *good) + "\n{oops"}) / "l.jsonl"

    def lines(corpus):
        return sorted(int(problem.id.split()[-1]) for problem in corpus.problems)

    assert lines(CorpusReader().split([listing], "test", or_all=True)) == [2, rows + 3]
    assert lines(CorpusReader().training([listing])[0]) == [rows + 3]


def test_no_split_stands_in_for_one_that_cannot_be_read(tmp_path):
    good = "path,text\na.wav,x"
    bad = "path,text\nb.wav,#N/A"
    write(tmp_path, {"train.csv": good, "test.csv": bad})
    scored = CorpusReader().split([tmp_path], "test", or_all=True)
    assert (scored.utterances, len(scored.problems)) == ([], 1)
    write(tmp_path, {"train.csv": bad, "test.csv": good})
    train, _ = CorpusReader().training([tmp_path])
    assert (train.utterances, len(train.problems)) == ([], 1)
