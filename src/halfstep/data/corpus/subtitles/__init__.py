"""Transcripts with times: SRT, WebVTT, Praat's TextGrid and NIST's STM."""
