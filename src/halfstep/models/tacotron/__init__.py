"""Tacotron 2 (Shen et al., 2018) and Tacotron (Wang et al., 2017), with SV2TTS's variant of it."""
