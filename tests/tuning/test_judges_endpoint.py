"""Every request here goes to a server that the test starts on loopback."""

import argparse
import base64
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from disco_kernels.cli import scoring
from disco_kernels.tuning.judges import EndpointJudge, Judge, LocalJudge, grade_degradation, settings_of
from disco_kernels.tuning.judges.address import Address
from disco_kernels.tuning.judges.chat import PROBE
from tests.conftest import SMOLLM

KEY = "sk-made/up-0123456789"


def completion(text, finish="stop", model="m"):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text}}
    return 200, {"model": model, "choices": [choice]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][0]["content"]
        self.server.prompts.append(prompt)
        self.server.last = self.headers, body
        if (response := self.server.respond(prompt)) is None:
            return
        content = json.dumps(response[1]).encode()
        self.send_response(response[0])
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.url, mock.prompts, mock.ended = f"http://127.0.0.1:{mock.server_port}/v1", [], threading.Event()
        mock.respond = lambda prompt: completion(prompt.upper())
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.ended.set()
        mock.shutdown()


def cached(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_requests_overlap_up_to_the_limit_and_replies_keep_their_order(server):
    together, room = threading.Barrier(3, timeout=30), threading.Semaphore(3)

    def respond(prompt):
        if not room.acquire(blocking=False):
            return 400, {"error": "too many at once"}
        together.wait()
        room.release()
        return completion(prompt.upper())

    server.respond = respond
    judge = EndpointJudge(server.url, "m", concurrency=3, retries=0, cache=None)
    assert isinstance(judge, Judge)
    assert judge.complete(list("abcdefa")) == list("ABCDEFA")
    assert len(server.prompts) == 6
    assert server.last[1]["temperature"] == 0
    assert judge.complete([]) == []


def test_rate_limits_and_server_errors_are_retried(server):
    responses = iter([(429, {}), (503, {}), completion("1")])
    server.respond = lambda prompt: next(responses)
    assert EndpointJudge(server.url, "m", retries=2).complete(["a"]) == ["1"]


def test_a_lasting_rate_limit_is_one_error_and_a_rerun_resumes(server):
    healthy = server.respond
    server.respond = lambda prompt: (429, {"error": {"message": "slow down"}}) if prompt == "c" else healthy(prompt)
    with pytest.raises(RuntimeError, match=r"the judge m at http://127.*429.*slow down.*are cached"):
        EndpointJudge(server.url, "m", concurrency=1, retries=1).complete(list("abcd"))
    assert server.prompts == list("abcc")
    server.respond, server.prompts = healthy, []
    assert EndpointJudge(server.url, "m").complete(list("abcd")) == list("ABCD")
    assert sorted(server.prompts) == list("cd")


def test_time_outs_are_retried_and_then_reported(server, tmp_path, caplog):
    def silent(prompt):
        server.ended.wait()

    server.respond = silent
    with caplog.at_level(logging.INFO, "openai"), pytest.raises(RuntimeError, match="timed out"):
        EndpointJudge(server.url, "m", timeout=0.05, retries=1).complete(["a"])
    assert caplog.text.count("Retrying request") == 1
    assert not cached(tmp_path)


@pytest.mark.parametrize(
    ("response", "message"),
    [(None, "Connection error"), ((200, {"error": "busy"}), "not a chat completion.*busy"), ((307, {}), "307")],
    ids=["hangs up", "no completion", "redirects"],
)
def test_other_failures_are_one_error(server, tmp_path, response, message):
    server.respond = lambda prompt: response
    with pytest.raises(RuntimeError, match=message):
        EndpointJudge(server.url, "m", retries=0).complete(["a"])
    assert server.prompts == ["a"]
    assert not cached(tmp_path)


@pytest.mark.parametrize("empty", [completion(""), completion(" \n"), completion(None), (200, {"choices": []})])
def test_an_empty_reply_has_no_grade_and_is_asked_for_again(server, empty):
    responses = iter([empty, completion("1"), completion("0")])
    server.respond = lambda prompt: next(responses)
    judge = EndpointJudge(server.url, "m")
    assert [grade_degradation(judge, ["q"], ["a"]) for _ in range(3)] == [[None], [1.0], [1.0]]
    assert server.prompts[2:] == [PROBE]


def test_the_cache_tells_judges_apart_and_heals(server, tmp_path):
    def requests(url=server.url, model="m", cache=tmp_path / "new" / "folder", **options):
        server.prompts.clear()
        assert EndpointJudge(url, model, cache=cache, **options).complete(["é"]) == ["É"]
        return server.prompts.count("é")

    assert [requests(cache=False), len(cached(tmp_path))] == [1, 0]
    assert [requests(), requests(), requests(server.url + "/"), requests(api_key=KEY)] == [1, 0, 0, 0]
    assert [requests(model="n"), requests(server.url + "2"), requests(max_tokens=5)] == [1, 1, 1]
    efforts = [{"effort": "low", "seed": 1}, {"seed": 1, "effort": "low"}, {"effort": "high", "seed": 1}]
    assert [requests(parameters=each) for each in efforts] == [1, 0, 1]
    for path in cached(tmp_path):
        path.write_bytes(b'"\xff')
    assert [requests(), requests()] == [1, 0]


@pytest.mark.parametrize("prompts", [["a"], ["a", "b"]], ids=["all cached", "some cached"])
def test_another_model_behind_the_same_name_grades_anew(server, prompts):
    server.respond = lambda prompt: completion("1", model="small")
    first = EndpointJudge(server.url, "m")
    assert first.complete(["a"]) == ["1"]
    before = settings_of(first)
    server.respond = lambda prompt: completion("4", model="large")
    second = EndpointJudge(server.url, "m")
    assert second.complete(prompts) == ["4"] * len(prompts)
    assert settings_of(second) != before
    with pytest.warns(UserWarning, match="replied as large and small"):
        assert first.complete(["a"]) == ["4"]


def test_settings_hold_what_changes_grades_and_nothing_else(server):
    def stated(**options):
        return json.dumps(settings_of(EndpointJudge(server.url, "m", **options)))

    assert stated() == stated(api_key=KEY, concurrency=1, timeout=5, retries=0, cache=False)
    assert len({stated(), stated(max_tokens=9), stated(parameters={"seed": 1})}) == 3


@pytest.mark.parametrize(("finish", "cause"), [("length", "raise max_tokens"), ("content_filter", "content filter")])
def test_an_unfinished_reply_has_no_grade_and_is_not_cached(server, tmp_path, finish, cause):
    server.respond = lambda prompt: completion("The scale says\n1: The answer is degraded, or", finish)
    with pytest.warns(UserWarning, match=f"2 of 2 prompts get no grade.*{cause}"):
        assert grade_degradation(EndpointJudge(server.url, "m"), ["q", "r"], ["a", "b"]) == [None, None]
    assert not cached(tmp_path)


def test_content_in_chunks_is_read_without_its_reasoning(server):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Grade: 0"}]}
    server.respond = lambda prompt: completion([thinking, *({"type": "text", "text": t} for t in ("Grade:", " 1"))])
    assert EndpointJudge(server.url, "m").complete(["a"]) == ["Grade: 1"]


@pytest.mark.parametrize("status", [400, 403])
def test_a_refused_prompt_has_no_grade_but_a_server_that_refuses_all_is_an_error(server, status):
    healthy, refusal = server.respond, (status, {"error": {"message": "Flagged", "code": "anything"}})
    server.respond = lambda prompt: refusal if prompt == "b" else healthy(prompt)
    judge = EndpointJudge(server.url, "m", concurrency=1)
    with pytest.warns(UserWarning, match="1 of 3 prompts get no grade.*refused the prompt.*Flagged"):
        assert judge.complete(list("abc")) == ["A", "", "C"]
    server.respond, server.prompts = lambda prompt: refusal, []
    with pytest.raises(RuntimeError, match="Flagged"):
        judge.complete(list("de"))
    assert server.prompts == ["d", PROBE]


def test_a_model_that_refuses_our_defaults_is_asked_in_its_own_terms(server):
    def respond(prompt):
        for name, code in ("max_tokens", "unsupported_parameter"), ("temperature", "unsupported_value"):
            if name in server.last[1]:
                return 400, {"error": {"message": f"Unsupported: {name}", "param": name, "code": code}}
        return completion("1")

    server.respond = respond
    assert EndpointJudge(server.url, "m", max_tokens=77, concurrency=1).complete(["a", "b"]) == ["1", "1"]
    assert server.prompts == list("aaab") and server.last[1]["max_completion_tokens"] == 77
    with pytest.raises(RuntimeError, match="Unsupported: temperature"):
        EndpointJudge(server.url, "m", parameters={"temperature": 0.5}).complete(["a"])


def judge_from(arguments):
    parser = argparse.ArgumentParser()
    scoring.add_scorer_arguments(parser)
    return scoring.scorers_of(parser.parse_args(arguments.split()))["degradation"].judge


@pytest.mark.parametrize(
    ("arguments", "fields"),
    [
        ("--judge-max-tokens 9", {"temperature": 0, "max_tokens": 9}),
        ("--judge-parameter max_completion_tokens=9", {"temperature": 0, "max_completion_tokens": 9}),
        (
            '--judge-parameter temperature=null --judge-parameter effort=low --judge-parameter extra={"a":false}',
            {"max_tokens": 1024, "effort": "low", "extra": {"a": False}},
        ),
    ],
)
def test_request_fields_from_the_command_line(server, arguments, fields):
    judge_from(f"--judge m --judge-url {server.url} {arguments}").complete(["a"])
    assert server.last[1] == {"model": "m", "messages": [{"role": "user", "content": "a"}], **fields}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--judge-max-tokens 9", "need --judge"), ("--judge m --judge-parameter a=1 --judge-parameter a=2", "twice")],
)
def test_judge_options_are_never_dropped(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        judge_from(arguments)


@pytest.mark.parametrize("in_url", [False, True])
def test_an_echoed_secret_reaches_no_file_log_or_error(server, tmp_path, caplog, in_url):
    token = base64.b64encode(f"someone:{KEY}".encode()).decode()
    echo = f"you sent {KEY} {token if in_url else ''}"
    server.respond = lambda prompt: completion(echo) if prompt == "a" else (401, {"error": {"message": echo}})
    url = server.url.replace("//", f"//someone:{KEY.replace('/', '%2F')}@") if in_url else server.url
    caplog.set_level(logging.DEBUG)
    judge = EndpointJudge(url, "m", api_key=None if in_url else KEY + "\n")
    replies = judge.complete(["a"])
    with pytest.raises(RuntimeError, match=r"401.*you sent \[hidden\]") as failure:
        judge.complete(["b"])
    assert server.last[0]["Authorization"] == (f"Basic {token}" if in_url else f"Bearer {KEY}")
    assert judge.name == f"m at {server.url}"
    assert failure.value.__context__ is None
    (file,) = cached(tmp_path)
    shown = [repr(judge), repr(vars(judge)), *replies, caplog.text, file.read_text()]
    shown += traceback.format_exception(failure.value)
    assert not [text for text in shown if "0123456789" in text or token in text]


def test_credentials_in_the_environment_are_not_sent_to_another_host(server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}")
    EndpointJudge(server.url, "m").complete(["a"])
    assert KEY not in str(server.last[0])


@pytest.mark.parametrize(
    ("url", "used"),
    [("https://api.openai.com/v1", True), ("http://api.openai.com/v1", False), ("https://api.openai.com.test", False)],
)
def test_which_urls_take_the_key_in_the_environment(monkeypatch, url, used):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert (KEY in Address(url, None).authorization) == used  # only parsed: an Address has no connection


@pytest.mark.parametrize(
    ("url", "key"),
    [
        (None, None),
        ("", None),
        ("127.0.0.1:1/v1", None),
        (f"http://127.0.0.1:1/v1?key={KEY}", None),
        (f"http://someone:{KEY}@127.0.0.1:1/v1", None),
        ("http://someone:word@127.0.0.1:1/v1", KEY),
        ("http://127.0.0.1:1/v1", f"{KEY}\n{KEY}"),
    ],
)
def test_a_bad_address_is_refused_without_being_quoted(url, key):
    with pytest.raises(ValueError, match=r"base_url|API key") as failure:
        EndpointJudge(url, "m", api_key=key)
    assert "sk-made" not in str(failure.value)
    assert failure.value.__context__ is None


@pytest.mark.parametrize(
    "option",
    [
        {"concurrency": 0},
        {"retries": -1},
        {"timeout": 0},
        {"max_tokens": 1.5},
        {"parameters": {"stream": True}},
        {"parameters": {"stop": {1}}},
    ],
)
def test_bad_options_are_named(server, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        EndpointJudge(server.url, "m", **option)


def test_a_missing_client_says_what_to_install(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(ImportError, match="pip install openai"):
        EndpointJudge(server.url, "m")


@pytest.fixture
def served(smollm, tmp_path):
    """SmolLM2 behind ``transformers serve``. The ``smollm`` fixture has downloaded it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", SMOLLM, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--device", "cpu", "--dtype", "float32"]

    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": HF_HUB_CACHE}  # XDG_CACHE_HOME has moved
    log = tmp_path / "serve.log"
    with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream, env=environment) as process:
        try:
            deadline = time.monotonic() + 300
            while True:
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.mark.hub
def test_a_real_server_replies_as_the_local_judge_does(served, smollm, tmp_path):
    prompts = ["What is the capital of France?", "Tell me a long story."]
    judge = EndpointJudge(served, SMOLLM, concurrency=2, max_tokens=12, cache=tmp_path / "replies")
    for each in judge, LocalJudge(*smollm, max_tokens=12):
        with pytest.warns(UserWarning, match="1 of 2 prompts.*cut off"):
            assert each.complete(prompts) == ["The capital of France is Paris.", ""]
    assert len(cached(tmp_path / "replies")) == 1
