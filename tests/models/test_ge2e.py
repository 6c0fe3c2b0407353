"""The speaker encoder."""

import pytest
import torch

from halfstep.models.ge2e import SpeakerEncoder, SpeakerEncoderConfig


@pytest.mark.parametrize("pools", ["last", "mean"])
def test_padding_does_not_change_an_embedding(pools):
    config = SpeakerEncoderConfig(
        hidden=12, layers=2, embedding=8, stacked_frames=2, reads="logs", pools=pools
    )
    model = SpeakerEncoder(config, bands=40)
    mels = torch.randn(2, 60, 40)
    torch.testing.assert_close(model(mels, lengths=[20, 60])[:1], model(mels[:1, :20]))
