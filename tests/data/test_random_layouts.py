"""A known corpus, written in random ways, is read as that corpus or refused, and nothing else."""

import csv
import io
import json
import random
from dataclasses import dataclass

import openpyxl
import pytest
from corpus_files import write

from halfstep import UsageError
from halfstep.data.corpus.layouts.detect import read_corpus

SEEDS_IN_A_TEST = 100
CLIPS = 12

# ruff: noqa: RUF001  # the texts are in many scripts
TEXTS = {
    "en": [
        *("The kettle is on.", "Yes.", 'She said "no", twice.', "Room 12; second floor"),
        *("shut the gate", "WELL I NEVER", "Is it far?", "New York", "Dr. Holt is out."),
    ],
    "de": ["Das Wasser kocht.", "Tür zu, bitte!", "ja", "es regnet seit 3 Tagen", "Grüß Gott"],
    "zh": ["今天下雨了。", "我买了3本书", "你好", "请问车站在哪里", "关门吧！"],
    "ko": ["비가 옵니다.", "차를 두 잔 주세요", "네", "문을 닫으세요."],
    "digits": ["7", "12", "one", "two", "nine", "0"],
}
TRANSLATIONS = ["Il pleut.", "Deux thés, merci.", "Ferme la porte", "C'est loin ?", "Bonne nuit."]
SPEAKERS = [
    ["mira", "tovin", "odel"],
    ["Mira Holt", "Tovin de Ruyter", "Odel"],
    ["p225", "p226", "spk_3"],
    ["0", "1", "2"],
    ["派蒙", "七七", "小明"],
]
NAMES = {
    "path": ["path", "Path", "audio_filepath", "file_name", "WAV", "File name"],
    "text": ["text", "Transcript", "sentence", "wrd", "txt", "Transcription (final)"],
    "speaker": ["speaker", "spk_id", "Speaker ID", "client_id"],
    "language": ["language", "lang", "locale"],
    "translation": ["translation", "english", "notes"],
    "seconds": ["length", "secs"],
    "samples": ["n_frames", "num_samples"],
    "gender": ["gender", "sex"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    clips = {f"wavs/clip{number}.wav": "" for number in range(CLIPS)}
    return write(tmp_path_factory.mktemp("corpus"), clips)


@dataclass
class Written:
    path: object
    rows: list
    """The true value of each role, for each utterance."""
    columns: str
    """The value of ``--columns`` that says where the path and the text are."""
    has_header: bool


def draw_rows(rng):
    language = rng.choice(list(TEXTS))
    speakers = rng.choice(SPEAKERS)[: rng.randint(1, 3)]
    spelling = rng.choice(["wavs/{}.wav", "{}", "{}.wav", "wavs\\{}.wav", "./wavs/{}.wav"])
    rows = []
    for number in range(rng.randint(4, CLIPS)):
        row = {
            "id": f"clip{number}",
            "path": spelling.format(f"clip{number}"),
            "text": rng.choice(TEXTS[language]),
            "speaker": rng.choice(speakers),
            "language": language.replace("digits", "en"),
            "translation": rng.choice(TRANSLATIONS),
            "seconds": f"{rng.uniform(1, 9):.2f}",
            "samples": str(rng.randint(16_000, 160_000)),
            "gender": rng.choice("MF"),
        }
        rows.append(row)
    return rows


def write_text(rng, path, table, has_header):
    delimiter = rng.choice("\t|;,")
    text = io.StringIO()
    if has_header and rng.random() < 0.2:
        text.write("Recordings of May\n\n")
    if delimiter == "|" and not has_header:
        text.writelines("|".join(row) + "\n" for row in table)
    else:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(table)
    content = text.getvalue().replace("\n", rng.choice(["\n", "\r\n", "\n\n"]))
    path.write_bytes(content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))


def write_json(rng, path, table):
    names, *rows = table
    entries = [dict(zip(names, row, strict=True)) for row in rows]
    lines = "\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)
    path.write_text(rng.choice([lines, json.dumps(entries, indent=1)]), encoding="utf-8")


def write_workbook(path, table):
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)
    book.save(path)


def write_randomly(rng, folder):
    rows = draw_rows(rng)
    extras = [role for role in NAMES if role not in ("path", "text") and rng.random() < 0.35]
    if "translation" in extras and not any(
        " " in row["text"] or "。" in row["text"] for row in rows
    ):
        extras.remove("translation")  # beside sentences, a few bare words look just like speakers
    roles = ["path", "text", *extras]
    rng.shuffle(roles)
    [suffix] = rng.choices([".csv", ".txt", ".json", ".xlsx"], weights=[8, 8, 3, 1])
    has_header = suffix == ".json" or rng.random() < 0.3
    table = [[row[role] for role in roles] for row in rows]
    if has_header:
        table.insert(0, [rng.choice(NAMES[role]) for role in roles])

    path = folder / f"list{suffix}"
    if suffix == ".json":
        write_json(rng, path, table)
    elif suffix == ".xlsx":
        write_workbook(path, table)
    else:
        write_text(rng, path, table, has_header)
    kept = [{role: row[role] for role in ("id", *roles)} for row in rows]
    columns = f"path={roles.index('path') + 1},text={roles.index('text') + 1}"
    return Written(path, kept, columns, has_header)


def assert_same(corpus, written, seed):
    """A list without a header may leave its speakers and languages unused, but must say so."""
    found = [(u.id, u.text, u.audio.is_part) for u in corpus.utterances]
    assert found == [(row["id"], row["text"], False) for row in written.rows], seed
    assert all(u.audio.path.is_file() for u in corpus.utterances), seed
    [reading] = corpus.readings
    assert len(reading.columns) + len(reading.unused) == len(written.rows[0]) - 1, seed
    for role in ("speaker", "language"):
        if written.has_header or role in reading.columns:
            values = [getattr(utterance, role) for utterance in corpus.utterances]
            assert values == [row.get(role) for row in written.rows], seed


@pytest.mark.parametrize("first_seed", range(0, 400, SEEDS_IN_A_TEST))
def test_a_list_gives_its_corpus_or_a_refusal_that_the_flag_settles(folder, first_seed):
    refusals = 0
    for seed in range(first_seed, first_seed + SEEDS_IN_A_TEST):
        written = write_randomly(random.Random(seed), folder)
        try:
            corpus = read_corpus(written.path)
        except UsageError as refusal:
            assert not written.has_header, seed
            assert "--columns" in str(refusal), seed
            refusals += 1
            corpus = read_corpus(written.path, columns=written.columns + ",start=none")
        assert_same(corpus, written, seed)
    assert refusals < SEEDS_IN_A_TEST / 2


def kaldi_files(rows):
    return {
        "wav.scp": "".join(f"{row['id']} wavs/{row['id']}.wav\n" for row in rows),
        "text": "".join(f"{row['id']}\t{row['text']}\n" for row in reversed(rows)),
    } | {f"wavs/{row['id']}.wav": "" for row in rows}


def paired_files(rows):
    texts = {f"txt/{row['id']}.lab": row["text"] + "\r\n" for row in rows}
    return texts | {f"wav/{row['id']}.wav": "" for row in rows}


def listed_text_files(rows):
    listing = "".join(f"wav/{row['id']}.wav,txt/{row['id']}.lab\n" for row in rows)
    return paired_files(rows) | {"manifest.csv": listing}


def fairseq_files(rows):
    return {
        "all.tsv": "wavs\n" + "".join(f"{row['id']}.wav\t{row['samples']}\n" for row in rows),
        "all.wrd": "".join(row["text"] + "\n" for row in rows),
    } | {f"wavs/{row['id']}.wav": "" for row in rows}


def stm_files(rows):
    files = {
        f"stm/{row['id']}.stm": f"{row['id']} 1 s 0 1 <o,f0,male> {row['text']}" for row in rows
    }
    return files | {f"sph/{row['id']}.sph": "" for row in rows}


@pytest.mark.parametrize(
    "layout", [kaldi_files, paired_files, listed_text_files, fairseq_files, stm_files]
)
@pytest.mark.parametrize("seed", range(4))
def test_a_folder_gives_its_corpus_in_every_layout(tmp_path, layout, seed):
    rng = random.Random(seed)
    rows = draw_rows(rng)
    prefix = rng.choice(["", "my corpus/", "v1/données/"])
    corpus = read_corpus(write(tmp_path, {prefix + name: v for name, v in layout(rows).items()}))
    found = {u.audio.path.stem: u.text for u in corpus.utterances if u.audio.path.is_file()}
    assert found == {row["id"]: row["text"] for row in rows}
    assert len(corpus.utterances) == len(rows)
