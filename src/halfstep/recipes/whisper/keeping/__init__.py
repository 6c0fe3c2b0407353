"""Fine-tuning that keeps what the starting model could do. ``--narrow`` goes without all of it.

Short clips, in one style of writing and from one domain, teach Whisper that there is nothing else.
So a run joins clips into windows with timestamps and previous text, gives their transcripts the
case and punctuation that they lack, and mixes in non-speech and general speech, on which the model
must go on agreeing with a frozen copy of the starting model, the *teacher*.

``mixture.py`` puts the parts together.
"""
