"""How plain transformers code transcribes with a model: as lines to print, and as a call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from halfstep.decoding.words import text_of
from halfstep.recipes.capabilities import Floats
from halfstep.recipes.common import hugging_face
from halfstep.recipes.common.hugging_face import HfModel
from halfstep.recipes.common.pretrained import PretrainedRecogniser
from halfstep.recipes.exporting.format import AUDIO
from halfstep.recipes.pretrained.decoder import DecoderKind
from halfstep.recipes.pretrained.prompts import Request
from halfstep.recipes.pretrained.recogniser import AnyRecogniser
from halfstep.recipes.whisper.recogniser import WhisperRecogniser

TASK = "automatic-speech-recognition"


class Call(ABC):
    """The way from audio to text for one model."""

    known_difference = "It writes tokens such as <unk>, which halfstep leaves out."

    def __init__(self, loaded: PretrainedRecogniser) -> None:
        self.loaded = loaded

    @abstractmethod
    def lines_for_folder(self, path: str) -> list[str]:
        """Give a whole program, for the Python literal of an export's folder."""

    @abstractmethod
    def lines_after_loading(self) -> list[str]:
        """Give the rest of one that has ``transformers``, ``model`` and ``processor``."""

    @abstractmethod
    def load(self, path: str) -> Any:
        """Do what ``lines_for_folder`` does before it transcribes."""

    @abstractmethod
    def join(self, model: HfModel, processor: Any) -> Any:
        """Make the same of its two parts."""

    @abstractmethod
    def transcribe(self, recogniser: Any, samples: Floats) -> str:
        """Transcribe a clip with what ``load`` or ``join`` gave."""

    def reference(self, samples: Floats) -> str:
        """Give halfstep's text for all of a clip, without first finding the speech in it."""
        loaded = self.loaded
        if isinstance(loaded, WhisperRecogniser):
            return loaded.transcribe_window(samples)
        if isinstance(loaded, AnyRecogniser):
            return text_of(loaded.decode(loaded.unlabelled_clip(samples)))
        return loaded.transcribe(samples, loaded.sample_rate)

    def _limit_for(self, samples: Floats) -> dict[str, Any]:
        """Give the settings that cut a decoder off where halfstep does."""
        loaded = self.loaded
        if isinstance(loaded, WhisperRecogniser):
            return {"max_new_tokens": loaded.most_tokens(len(samples)), "num_beams": 1}
        if isinstance(loaded, AnyRecogniser) and isinstance(loaded.kind, DecoderKind):
            return {"max_new_tokens": loaded.kind.most_tokens(len(samples))}
        return {}


class PipelineCall(Call):
    """Through ``pipeline``, with ``settings`` for ``generate``."""

    def __init__(self, loaded: PretrainedRecogniser, settings: Mapping[str, Any]) -> None:
        super().__init__(loaded)
        self._settings = dict(settings)
        self._for_any_length: dict[str, Any] = {}
        if isinstance(loaded, WhisperRecogniser):
            self.known_difference = ""
            self._for_any_length = {"return_timestamps": True}
        elif loaded.auto_class == "AutoModelForCTC" and _has_known_hop(loaded.hf_model):
            self._for_any_length = {"chunk_length_s": 30}

    def lines_for_folder(self, path: str) -> list[str]:
        """Let the pipeline load it all."""
        return [
            "from transformers import pipeline",
            f"recognise = pipeline({TASK!r}, model={path})",
            self._transcribing_line(),
        ]

    def lines_after_loading(self) -> list[str]:
        """Give the pipeline its parts."""
        parts = "tokenizer=processor.tokenizer, feature_extractor=processor.feature_extractor"
        return [
            f"recognise = transformers.pipeline({TASK!r}, model=model, {parts})",
            self._transcribing_line(),
        ]

    def _transcribing_line(self) -> str:
        settings = {"generate_kwargs": self._settings} if self._settings else {}
        arguments = _arguments(repr(AUDIO), self._for_any_length | settings)
        return f"print(recognise({arguments})['text'])"

    def load(self, path: str) -> Any:
        """Give the pipeline of a folder."""
        transformers = hugging_face.import_transformers()
        settings = {"use_kernels": False}
        return transformers.pipeline(TASK, model=path, device="cpu", model_kwargs=settings)

    def join(self, model: HfModel, processor: Any) -> Any:
        """Give the pipeline of a model."""
        return hugging_face.import_transformers().pipeline(
            TASK,
            model=model,
            tokenizer=processor.tokenizer,
            feature_extractor=processor.feature_extractor,
            device="cpu",
        )

    def transcribe(self, recogniser: Any, samples: Floats) -> str:
        """Call the pipeline."""
        settings = self._settings | self._limit_for(samples)
        arguments = {"generate_kwargs": settings} if settings else {}
        return str(recogniser(samples, **arguments)["text"])


class ProcessorCall(Call):
    """Through the processor and ``generate``, for a model whose prompt a pipeline leaves out."""

    def __init__(self, loaded: PretrainedRecogniser, request: Request) -> None:
        super().__init__(loaded)
        self._request = request
        has_encoder = loaded.hf_model.config.is_encoder_decoder
        self._prompt = "decoder_input_ids" if has_encoder else "input_ids"
        self._decoding: dict[str, Any] = {"skip_special_tokens": True}
        if not has_encoder:
            self._decoding = {"return_format": "transcription_only"}
            self.known_difference = "Its processor shortens long repetitions."

    def lines_for_folder(self, path: str) -> list[str]:
        """Load the two parts first."""
        return [
            "import transformers",
            f"model = transformers.{self.loaded.auto_class}.from_pretrained({path})",
            f"processor = transformers.AutoProcessor.from_pretrained({path})",
            *self.lines_after_loading(),
        ]

    def lines_after_loading(self) -> list[str]:
        """Read the audio, make the prompt, and decode what follows it."""
        method = f"processor.{self._request.method}".removesuffix(".__call__")
        return [
            "import soundfile, soxr",
            f"samples, rate = soundfile.read({AUDIO!r}, dtype='float32', always_2d=True)",
            f"samples = soxr.resample(samples.mean(1), rate, {self.loaded.sample_rate})",
            f"inputs = {method}({_arguments('samples', self._request.arguments)})",
            f"tokens = model.generate(**inputs)[0, inputs[{self._prompt!r}].shape[1]:]",
            f"print(processor.decode({_arguments('tokens', self._decoding)}))",
        ]

    def load(self, path: str) -> Any:
        """Give the model and the processor of a folder."""
        transformers = hugging_face.import_transformers()
        auto_class = getattr(transformers, self.loaded.auto_class)
        model = auto_class.from_pretrained(path, use_kernels=False)
        return self.join(model, transformers.AutoProcessor.from_pretrained(path))

    def join(self, model: HfModel, processor: Any) -> Any:
        """Pair them."""
        return model, processor

    def transcribe(self, recogniser: Any, samples: Floats) -> str:
        """Do as the lines do."""
        model, processor = recogniser
        inputs = self._request.of(processor, samples)
        tokens = model.generate(**inputs, **self._limit_for(samples))
        answer = tokens[0, inputs[self._prompt].shape[1] :]
        return str(processor.decode(answer, **self._decoding))


def call_for(loaded: PretrainedRecogniser) -> Call:
    """Choose the way for a model, in the language that it was trained on or is given."""
    if not isinstance(loaded, AnyRecogniser) or not isinstance(loaded.kind, DecoderKind):
        return PipelineCall(loaded, settings={})
    language = loaded.normaliser.language
    request = loaded.kind.prompts.request(language)
    if request:
        return ProcessorCall(loaded, request)
    return PipelineCall(loaded, loaded.kind.prompts.settings(language))


def _has_known_hop(model: HfModel) -> bool:
    """Tell whether a pipeline can join the frames of a CTC model's chunks."""
    return model.main_input_name == "input_values" and hasattr(
        model.config, "inputs_to_logits_ratio"
    )


def _arguments(first: str, keywords: Mapping[str, Any]) -> str:
    return ", ".join([first, *(f"{name}={value!r}" for name, value in keywords.items())])
