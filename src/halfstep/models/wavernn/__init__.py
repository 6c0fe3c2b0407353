"""WaveRNN (Kalchbrenner et al., 2018), as fatchord and SV2TTS have it."""
