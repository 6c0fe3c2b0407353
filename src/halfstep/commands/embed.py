"""``halfstep embed``."""

import io
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from halfstep.commands.shared.command import Invocation, ModelCommand, require
from halfstep.commands.shared.each_file import for_each, output_paths
from halfstep.runtime.flags import argument, flag
from halfstep.runtime.system import files
from halfstep.runtime.system.console import printable

if TYPE_CHECKING:
    from halfstep.recipes.capabilities import Floats


@dataclass(frozen=True, kw_only=True)
class Embed(ModelCommand):
    """Print a JSON line with each recording's speaker embedding, or write .npy files."""

    name = "embed"
    run_flags = ("device", "precision")

    audio: tuple[str, ...] = argument("AUDIO...", help="Audio files.")
    out: Path | None = flag(
        None, help="A .npy file, which gets a row for each of several recordings, or a folder."
    )

    def run(self, invocation: Invocation) -> None:
        """Embed each file, and print or write the embeddings."""
        import numpy as np
        import torch

        from halfstep.data import audio
        from halfstep.precision import inference
        from halfstep.recipes import loading
        from halfstep.recipes.capabilities import Embedder
        from halfstep.recipes.common.synthesis import MAX_RECORDING_SECONDS

        require(self.audio, "at least one audio file")
        stacked_file = None
        outputs = {}
        if self.out and self.out.suffix == ".npy" and len(self.audio) > 1:
            stacked_file = self.out
            files.require_writable(stacked_file)
        elif self.out:
            outputs = output_paths(self.audio, self.out, ".npy")
        options = invocation.run_options()
        embedder = loading.load(self.model, Embedder, options, self.recipe)
        numerics = loading.numerics_for(self.model, embedder.model, options.precision)
        rows = []

        def embed(name: str) -> None:
            samples, sample_rate = audio.read(Path(name), MAX_RECORDING_SECONDS)
            job = partial(embedder.embed, samples, sample_rate)
            with torch.no_grad():
                embedding = inference.run(job, embedder.model, numerics, is_finite=_is_finite)
            if stacked_file:
                rows.append(embedding)
            elif outputs:
                _save(outputs[name], embedding)
            else:
                print(json.dumps({"path": name, "embedding": embedding.tolist()}), flush=True)

        for_each(self.audio, "embed", embed)
        if stacked_file:
            _save(stacked_file, np.stack(rows))


def _is_finite(embedding: "Floats") -> bool:
    import numpy as np

    return bool(np.isfinite(embedding).all())


def _save(path: Path, array: "Floats") -> None:
    import numpy as np

    content = io.BytesIO()
    np.save(content, array)
    files.write_output(path, content.getvalue())
    print(printable(path), flush=True)
