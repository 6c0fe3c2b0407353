"""Places lines of classes with ctc-segmentation, and prints each one's start, end and score."""

import json
import sys

import ctc_segmentation
import numpy as np

log_probs = np.load(sys.argv[1])
job = json.load(sys.stdin)
config = ctc_segmentation.CtcSegmentationParameters(
    char_list=[str(number) for number in range(log_probs.shape[1])],
    index_duration=job["frame_seconds"],
    blank_transition_cost_zero=True,  # its setting for speech between the lines
)
lines = [np.array(line) for line in job["lines"]]
text, line_starts = ctc_segmentation.prepare_token_list(config, lines)
timings, scores, _ = ctc_segmentation.ctc_segmentation(config, log_probs, text)
segments = ctc_segmentation.determine_utterance_segments(
    config, line_starts, scores, timings, lines
)
print(json.dumps([[float(value) for value in segment] for segment in segments]))
