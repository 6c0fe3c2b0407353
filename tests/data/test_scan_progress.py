"""The lines that say how far a scan of audio has come."""

from types import SimpleNamespace

from halfstep.data.features import progress


def test_the_time_left_does_not_count_the_start_of_the_workers(monkeypatch, capsys):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def scan():
        clock.seconds += 60
        for number in range(10):
            clock.seconds += 1
            yield number

    assert list(progress.with_progress(scan(), total=10, known=0, ranks=1)) == list(range(10))
    assert capsys.readouterr().err == "Read 6 of 10 clips (60%), 0:00:04 to go.\n"
