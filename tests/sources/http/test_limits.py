import signal
import subprocess
import sys
import threading

import pytest

from airflow_incload import __version__
from airflow_incload.core.errors import CancelledError, ConfigError, TransientError
from airflow_incload.core.run import Run

SLEEP = Run.sleep
DATE = {"Date": "Fri, 01 Mar 2024 11:00:00 GMT"}
THEN = 1709290800


@pytest.mark.parametrize(
    ("status", "headers", "pause"),
    [
        (403, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": THEN + 90}, 90),
        (403, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": THEN - 5}, 1),
        (403, {"x-ratelimit-remaining": 0}, 1),
        (429, {"RateLimit-Remaining": 0, "RateLimit-Reset": 12}, 12),
        (429, {"X-Rate-Limit-Reset": (THEN + 20) * 1000}, 20),
        (429, {"X-RateLimit-Reset": "2024-03-01T11:02Z"}, 120),
        (429, {"RateLimit": "limit=100, remaining=0, reset=5"}, 5),
        (429, {"RateLimit": '"day";r=900;t=40000, "minute";r=0;t=30'}, 30),
        (429, {"x-ratelimit-remaining-requests": 0, "x-ratelimit-reset-requests": "1m30s"}, 90),
        (429, {"x-ratelimit-remaining": 4000, "x-ratelimit-reset": THEN + 3000}, 1),
        (429, {"Retry-After": "2.0", "x-ratelimit-remaining": 0, "x-ratelimit-reset": THEN + 90}, 2),
    ],
    ids=str,
)
def test_a_rate_limit_is_waited_out_by_the_servers_clock(api, read, pauses, status, headers, pause):
    api.answers(None, (status, DATE | headers, {}))
    assert (len(read(api.source())), pauses) == (5, [pause])


def test_a_403_is_a_rate_limit_only_if_it_says_so(api, read):
    api.answers((403, {}, [{"errorCode": "REQUEST_LIMIT_EXCEEDED"}]))
    assert len(read(api.source())) == 5
    api.answers((403, {"x-ratelimit-remaining": 10, "x-ratelimit-reset": 5}, {}))
    with pytest.raises(ConfigError, match="Check the credentials"):
        read(api.source())


def test_a_used_up_limit_is_waited_for_before_the_next_request_only(api, read, pauses):
    api.hook = lambda request: (200, {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 600}, api.page(request)[2])
    assert len(read(api.source())) == 5
    assert pauses == pytest.approx([600, 600], abs=30)


def test_the_wait_has_a_bound(api, read, pauses):
    api.answers((403, DATE | {"x-ratelimit-remaining": 0, "x-ratelimit-reset": THEN + 90}, {}))
    with pytest.raises(TransientError, match="a wait of 90 s, which is over max_wait"):
        read(api.source(max_wait=60))
    assert pauses == []


def test_requests_are_spaced_and_name_the_product(api, read, pauses):
    read(api.source(rate_limit=0.001))
    assert pauses == pytest.approx([1000, 1000], abs=30)
    assert api.seen[0].headers["User-Agent"] == f"airflow-incload/{__version__}"


def test_a_stop_ends_the_wait(jobs, api, monkeypatch):
    run = jobs.run()
    monkeypatch.setattr(
        Run, "sleep", lambda run, seconds: threading.Timer(0.05, run.cancel).start() or SLEEP(run, seconds)
    )
    api.answers((429, {"Retry-After": 3000}, {}))
    with api.source().open(run) as reader, pytest.raises(CancelledError):
        reader.read_all()


def test_sigterm_ends_the_command_in_a_stalled_request(api, tmp_path):
    asked, done = threading.Event(), threading.Event()
    api.hook = lambda request: asked.set() or (done.wait() and None)
    (path := tmp_path / "api.yaml").write_text(
        f"{{name: a, source: {{http: {{url: '{api.url}'}}}}, target: {{url: 'sqlite:///{tmp_path}/w.db'}}, "
        "tables: [{name: t, primaryKeys: id}]}"
    )
    with subprocess.Popen([sys.executable, "-m", "airflow_incload", "run", path], stderr=subprocess.PIPE) as command:
        try:
            assert asked.wait(60)
            command.send_signal(signal.SIGTERM)
            assert b"stopped" in command.communicate(timeout=20)[1]
        finally:
            done.set()
            command.kill()
    assert (command.returncode > 0, len(api.seen)) == (True, 1)


def test_a_reset_in_milliseconds(api, read, pauses):
    api.answers((429, {"X-Rate-Limit-Time-Reset-Ms": 3000}, {}))
    assert len(read(api.source())) == 5
    assert 3 <= max(pauses) < 5
