"""Finding the speaker encoder that a voice-cloning Tacotron is conditioned on."""

from pathlib import Path

from halfstep.engine.options import RunOptions
from halfstep.recipes.speaker_encoder.embedder import SpeakerEmbedder
from halfstep.recipes.store import saved
from halfstep.recipes.tacotron.description import Description
from halfstep.recipes.tacotron.options import SynthesisOptions, TacotronOptions
from halfstep.runtime.errors import UsageError


def load_embedder(folder: Path | None, options: SynthesisOptions) -> SpeakerEmbedder | None:
    """Open the speaker encoder that a model was trained with, or else that of ``--encoder``.

    Args:
        folder: The synthesizer's run or model folder, or ``None`` for one that is not made yet.
        options: Those of the current command.
    """
    path = _encoder_path(folder, options)
    embedder = None
    if path:
        saved.read_model(path, "speaker-encoder")  # refuses a model of another recipe
        embedder = SpeakerEmbedder.load(path, RunOptions(device=options.device))
    if folder:
        _require_fit(folder, embedder)
    return embedder


def embedding_size(embedder: SpeakerEmbedder | None) -> int:
    """Give the size of an encoder's embeddings, or 0 without one."""
    return embedder.config.embedding if embedder else 0


def _encoder_path(folder: Path | None, options: SynthesisOptions) -> Path | None:
    given = options.encoder if isinstance(options, TacotronOptions) else None
    if folder is None or not (folder / saved.ENCODER).is_dir():
        return given
    is_resumed = folder == options.out  # the options then hold the run's first --encoder
    if given and not is_resumed:
        raise UsageError(f"{folder} has the speaker encoder that it needs. Leave out --encoder.")
    return folder / saved.ENCODER


def _require_fit(folder: Path, embedder: SpeakerEmbedder | None) -> None:
    expected_size = Description.read(folder).speaker_size
    if expected_size == embedding_size(embedder):
        return
    if not expected_size:
        raise UsageError(f"{folder} speaks in one voice only. Leave out --encoder.")
    raise UsageError(
        f"{folder} is conditioned on embeddings of size {expected_size}. Give the speaker encoder "
        "that it was trained with, as --encoder MODEL."
    )
