"""The data of each part of a report. A view is empty if the run has nothing to show there."""
