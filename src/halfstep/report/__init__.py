"""What a run tells its user afterwards: ``report.html``, ``summary.json`` and advice."""
