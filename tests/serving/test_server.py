"""``disco-kernels serve``: a real server on loopback, through the ``openai`` client."""

import asyncio
import contextlib
import ipaddress
import json
import random
import socket
import time
import types

import openai
import psutil
import pytest
import torch

from tests.serving.support import SMALL, running, save_model, save_steerings, steerings_for, text_of, true_logprobs
from tests.support import tokens

pytestmark = [pytest.mark.serving, pytest.mark.filterwarnings("ignore:deprecated")]  # the client's completions

PROMPT = tokens(70).tolist()
MESSAGES = [{"role": "user", "content": "How are you?"}]
BAD = {
    "cold": "no steering called 'cold'; this server has brief, deep, warm",
    "../steerings/warm": "no steering called",
    "warm=much": "weight of 'warm' must be a number from -100 to 100",
    "warm=1e30": "weight of 'warm' must be a number",
    "warm,warm": "twice",
    7: "must be text",
}


def _as_text(value):
    return "" if value is True else f"={json.dumps(value) if isinstance(value, dict) else value}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("server")
    model = save_model(root / "model")
    folder = save_steerings(root / "steerings", steerings := steerings_for(model))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = SMALL | {"port": port, "served_model_name": "m", "enable_prompt_tokens_details": True, "max_num_seqs": 48}
    # vLLM's CPU build keeps some memory for each size of step that it meets, and takes its cache's pages as it
    # uses them. With few sizes and a small cache, both are soon over.
    options |= {"max_num_batched_tokens": 48, "kv_cache_memory_bytes": 2**22, "disable_uvicorn_access_log": True}
    words = [f"--{name.replace('_', '-')}{_as_text(value)}" for name, value in options.items()]
    command = ["-m", "disco_kernels", "serve", root / "model", "--steerings", folder, *words]
    address = {"base_url": f"http://127.0.0.1:{port}/v1", "api_key": "none", "max_retries": 0}
    client = openai.OpenAI(**address, http_client=openai.DefaultHttpxClient(trust_env=False))
    with running(command, {"VLLM_PLUGINS": "another"}) as process:
        while process.poll() is None:
            with contextlib.suppress(openai.APIConnectionError):
                client.models.list()
                break
            time.sleep(0.5)
        assert process.poll() is None, "the server did not start"

        def truth(weights, prompt, answer):
            return true_logprobs(model, steerings, weights, prompt, answer)

        def members():
            return [own := psutil.Process(process.pid), *own.children(recursive=True)]

        yield types.SimpleNamespace(client=client, address=address, truth=truth, members=members, port=port)


def asking(steering, **more):
    return {"model": "m", "extra_body": {"vllm_xargs": {"steering": steering}, "return_token_ids": True} | more}


def complete(client, steering, prompt=PROMPT, max_tokens=4, stream=False, **more):
    greedy = {"max_tokens": max_tokens, "temperature": 0, "logprobs": 1, "stream": stream}
    return client.completions.create(prompt=prompt, **greedy, **asking(steering, ignore_eos=True, **more))


def assert_own(server, weights, prompt, answer, logprobs):
    truth = server.truth(weights, prompt, answer)
    torch.testing.assert_close(torch.tensor(logprobs), truth[range(len(answer)), answer], atol=1e-3, rtol=0)


def test_nothing_listens_beyond_loopback(server):
    listening = [c.laddr for each in server.members() for c in each.net_connections() if c.status == psutil.CONN_LISTEN]
    assert server.port in [each.port for each in listening]
    assert all(ipaddress.ip_address(each.ip.removeprefix("::ffff:")).is_loopback for each in listening), listening


def test_the_prefix_cache(server):
    steps = [({}, None, 0), ({"warm": 1}, None, 0), ({"warm": 1}, None, 64), ({"warm": 1}, "mine", 0)]
    for weights, salt, cached in [*steps, ({"warm": 1}, "mine", 64), ({"brief": 1}, "mine", 0), ({}, None, 64)]:
        reply = complete(server.client, text_of(weights), cache_salt=salt)
        assert_own(server, weights, PROMPT, reply.choices[0].token_ids, reply.choices[0].logprobs.token_logprobs)
        assert reply.usage.prompt_tokens_details.cached_tokens == cached


def test_chats_streams_and_responses(server):
    weights, request = {"warm": 0.5, "brief": 1}, asking("warm=0.5, brief")
    chat = {"messages": MESSAGES, "max_tokens": 5, "temperature": 0, "logprobs": True} | request
    reply = server.client.chat.completions.create(**chat)
    (choice,) = reply.choices
    assert_own(server, weights, reply.prompt_token_ids, choice.token_ids, [t.logprob for t in choice.logprobs.content])
    pieces = server.client.chat.completions.create(**chat, stream=True)
    assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == choice.message.content
    response = server.client.responses.create(input=MESSAGES, max_output_tokens=5, temperature=0, **request)
    unsteered = server.client.responses.create(input=MESSAGES, max_output_tokens=5, temperature=0, model="m")
    assert response.output_text == choice.message.content != unsteered.output_text


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_400_that_names_the_cause(server, stream):
    client = server.client
    for steering, message in BAD.items():
        for create, given in [
            (client.completions.create, {"prompt": PROMPT}),
            (client.chat.completions.create, {"messages": MESSAGES}),
            (client.responses.create, {"input": MESSAGES}),
        ]:
            with pytest.raises(openai.BadRequestError) as refusal:
                create(**given, stream=stream, **asking(steering))
            assert message in refusal.value.body["message"] and refusal.value.param == "steering"


def test_a_steering_that_vllm_would_drop_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="beam search cannot be steered"):
        complete(server.client, "warm", use_beam_search=True, n=2)
    with pytest.raises(openai.BadRequestError, match="belongs inside vllm_xargs"):
        server.client.chat.completions.create(model="m", messages=MESSAGES, extra_body={"steering": "warm"})
    scoring = {"query": [2], "items": [[3]], "label_token_ids": [4], "vllm_xargs": {"steering": "warm"}}
    with pytest.raises(openai.BadRequestError, match="generative_scoring cannot be steered"):
        server.client.post(f"http://127.0.0.1:{server.port}/generative_scoring", body=scoring, cast_to=object)


async def crowd(server, seed):
    """200 requests at once, with 64 settings that no earlier crowd had. Returns the 160 that are valid and wanted."""
    draw = random.Random(seed)
    settings = [{name: round(draw.uniform(-2, 2), 3) for name in ("warm", "brief", "deep")} for _ in range(63)] + [{}]

    async def valid(client, index):
        weights, prompt = settings[index % 64], PROMPT[: 33 + index % 7]
        (choice,) = (await complete(client, text_of(weights), prompt)).choices
        return weights, prompt, choice.token_ids, choice.logprobs.token_logprobs

    async def invalid(client, index):
        with pytest.raises(openai.BadRequestError):
            await complete(client, list(BAD)[index % len(BAD)])

    async def cancelled(client, index):
        async with await complete(client, text_of(settings[index]), max_tokens=150, stream=True) as stream:
            if index % 2:  # the others hang up while they are still waiting
                await anext(aiter(stream))

    jobs = [(job, index) for job, count in ((valid, 160), (invalid, 20), (cancelled, 20)) for index in range(count)]
    draw.shuffle(jobs)
    async with openai.AsyncOpenAI(
        **server.address, http_client=openai.DefaultAsyncHttpxClient(trust_env=False)
    ) as client:
        return list(filter(None, await asyncio.gather(*(job(client, index) for job, index in jobs))))


def test_a_crowd_of_requests_and_the_servers_memory(server):
    megabytes = []
    for seed in range(14):
        results = asyncio.run(crowd(server, seed))
        megabytes.append(sum(each.memory_info().rss for each in server.members()) / 2**20)
        assert len(results) == 160
        for result in results if seed in (0, 13) else ():
            assert_own(server, *result)
    print("memory after each crowd, in MiB:", [round(each, 1) for each in megabytes])
    assert megabytes[-1] < megabytes[-6] + 10
