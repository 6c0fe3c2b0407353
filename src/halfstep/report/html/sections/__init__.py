"""The parts of a report. Each gives nothing for a run that has nothing to show there."""
