from robench import progress


def test_a_slow_first_job_does_not_multiply_the_time_left(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    informed, blind = (progress._Clock(1000, 0, expected, began=0) for expected in (600, 0))
    now[0] = 30  # for the first hundredth, which was expected to take 6
    assert (informed.left(10), blind.left(10)) == ("about 11:47 left", "about 49:30 left")
    now[0] = 1080  # all is twice as slow as expected, so two minutes are left
    assert informed.left(900) == "about 1:49 left"
