"""What sherpa-onnx needs beside a recogniser's graph, and running the export in it."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from halfstep.recipes.capabilities import Floats
from halfstep.recipes.common import searching
from halfstep.recipes.common.ctc import CtcRecogniser, PhoneRecogniser
from halfstep.recipes.exporting.format import AUDIO, Consumer, Usage, how_to_install, literal
from halfstep.recipes.exporting.onnx.capability import OnnxModel
from halfstep.recipes.exporting.onnx.decoding_graph import DecodingGraph, NGrams
from halfstep.recipes.store import saved

MODEL = "model.onnx"
TOKENS = "tokens.txt"
BLANK = "<blk>"
SPACE = "\u2581"

_PROGRAM = "sherpa-onnx"
_GRAPH = "HLG.fst"
_WORDS = "words.txt"
_DROPPED = "SIL"
"""sherpa-onnx leaves a token of this name out of every text."""
_MODEL_TYPES = {
    "from_zipformer_ctc": "zipformer2_ctc",
    "from_omnilingual_asr_ctc": "omnilingual-asr",
    "from_transducer": "conformer",
}


class SherpaFiles:
    """A recogniser's ``tokens.txt``, and for one over phones its words and its decoding graph."""

    def __init__(
        self, recogniser: CtcRecogniser, model: OnnxModel, source: Path, graphs: Mapping[str, str]
    ) -> None:
        """``graphs`` has the name of each ONNX file, by the loader's argument that takes it."""
        self._graphs = graphs
        self._recogniser = recogniser
        self._loader = model.sherpa_loader
        self._settings = model.sherpa_settings
        self._source = source
        self._has_phones = isinstance(recogniser, PhoneRecogniser)
        self._tokens = _tokens_of(recogniser)
        self.notes: list[str] = []
        """Where sherpa-onnx falls short of the model. ``write`` may add to them."""
        if model.why_not_sherpa:
            self.notes.append(f"{_PROGRAM} cannot run this model: {model.why_not_sherpa}.")
        elif _DROPPED in self._tokens:
            self.notes.append(f"{_PROGRAM} drops the model's unit {_DROPPED} from its texts.")

    def metadata(self) -> dict[str, str]:
        """Give the entries by which sherpa-onnx tells what kind of model a file holds."""
        metadata = {"vocab_size": str(len(self._tokens))}
        if self._loader:
            metadata["model_type"] = _MODEL_TYPES[self._loader]
        return metadata

    def write(self, folder: Path) -> None:
        """Write the files."""
        _write_symbols(folder / TOKENS, self._tokens)
        if self._has_phones:
            self._write_graph(folder)

    def usage(self, folder: Path) -> list[Usage]:
        """Give the lines for sherpa-onnx, if it can run the model."""
        if not self._loader:
            return []
        arguments = ", ".join(
            f"{name}={value!r}" for name, value in self._arguments(folder).items()
        )
        lines = [
            "import sherpa_onnx, soundfile",
            f"recogniser = sherpa_onnx.OfflineRecognizer.{self._loader}({arguments})",
            f"samples, rate = soundfile.read({AUDIO!r}, dtype='float32', always_2d=True)",
            "stream = recogniser.create_stream()",
            "stream.accept_waveform(rate, samples.mean(1))",
            "recogniser.decode_stream(stream)",
        ]
        if self._has_phones:
            lines += [
                f"words = open({literal(folder / _WORDS)}, encoding='utf-8').read().split()[::2]",
                "print(*(words[number] for number in stream.result.words))",
            ]
        else:
            lines.append("print(stream.result.text)")
        return [Usage(_PROGRAM, lines)]

    def consumers(self, folder: Path) -> list[Consumer]:
        """Give sherpa-onnx, if it can run the model."""
        if not self._loader:
            return []
        recogniser = self._recogniser
        other_search = "Its search keeps the best path, and ours sums over a transcript's paths."
        consumer = Consumer(
            name=_PROGRAM,
            run=partial(self._transcribe, folder),
            reference=self._own_text,
            how_to_install=how_to_install("sherpa_onnx", _PROGRAM),
            known_difference=other_search if recogniser.search else "",
        )
        return [consumer]

    def _own_text(self, samples: Floats) -> str:
        if self._has_phones:  # whose words come apart, also in a script without spaces
            return " ".join(word.text for word in self._recogniser.words(samples, timed=False))
        return self._recogniser.transcribe(samples, self._recogniser.sample_rate)

    def _arguments(self, folder: Path) -> dict[str, str | int]:
        names = {**self._graphs, "tokens": TOKENS}
        if self._has_phones:
            names["ctc_graph"] = _GRAPH
        paths = {argument: (folder / name).as_posix() for argument, name in names.items()}
        return {**paths, **self._settings}

    def _write_graph(self, folder: Path) -> None:
        """Write the run's lexicon and language model, with the weights that it tuned."""
        recogniser = self._recogniser
        assert recogniser.search is not None
        lm = saved.folder_of(self._source) / searching.OWN_LM
        ngrams = NGrams.read(lm, recogniser.normaliser.lower)
        if not ngrams.is_whole:
            self.notes.append(f"{_GRAPH} has the large language model up to order {ngrams.order}.")
        spellings = {word: recogniser.spell(word) for word in sorted(recogniser.search.lm.numbers)}
        pronunciations = {
            word: each.sequences for word, each in spellings.items() if each.sequences
        }
        weights = recogniser.search_weights
        graph = DecodingGraph(ngrams, pronunciations, recogniser.alphabet, weights)
        graph.write(folder / _GRAPH)
        _write_symbols(folder / _WORDS, ["<eps>", *(spellings[w].written for w in graph.words)])

    def _transcribe(self, folder: Path, clips: Sequence[Floats]) -> list[str]:
        from sherpa_onnx import OfflineRecognizer

        recogniser = getattr(OfflineRecognizer, str(self._loader))(**self._arguments(folder))
        streams = [recogniser.create_stream() for _ in clips]
        for stream, samples in zip(streams, clips, strict=True):
            stream.accept_waveform(self._recogniser.sample_rate, samples)
            recogniser.decode_stream(stream)
        if not self._has_phones:
            return [stream.result.text for stream in streams]
        words = (folder / _WORDS).read_text("utf-8").split()[::2]
        return [" ".join(words[number] for number in stream.result.words) for stream in streams]


def _tokens_of(recogniser: CtcRecogniser) -> list[str]:
    """Name each class without white space. One that writes nothing is in angle brackets."""
    texts = list(recogniser.class_texts)
    if isinstance(recogniser, PhoneRecogniser):
        texts = ["", *(f" {phone}" for phone in recogniser.phones)]
    tokens = [
        "".join(SPACE if character.isspace() else character for character in text) or f"<{number}>"
        for number, text in enumerate(texts)
    ]
    tokens[recogniser.alphabet.blank] = BLANK
    return tokens


def _write_symbols(path: Path, symbols: Sequence[str]) -> None:
    lines = [f"{symbol} {number}\n" for number, symbol in enumerate(symbols)]
    path.write_bytes("".join(lines).encode())
