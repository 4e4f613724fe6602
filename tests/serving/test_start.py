"""What happens before vLLM runs: the command, the entry point, and the checks of a release and its modes."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from disco_kernels.cli import main
from disco_kernels.serving.support import NEWEST, OLDEST, check_version, folder_for
from tests.serving.support import save_steerings, small_model, steerings_for


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Gives the words after vLLM's program, and the variables that the command has added."""
    save_steerings(tmp_path / "mine", steerings_for(small_model()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__spec__=importlib.util.find_spec("json")))

    def run(words, **variables):
        with (
            mock.patch.dict(os.environ, variables, clear=True),
            mock.patch("os.execve", side_effect=KeyboardInterrupt) as start,
        ):
            main(["serve", *words.split()])
        _, arguments, environment = start.call_args.args
        return " ".join(arguments[4:]), dict(environment.items() - variables.items())

    return run


def test_the_command_stays_on_loopback_and_passes_options_on(serve, tmp_path):
    words, added = serve("m --port 9 --steerings mine -tp 2 --s --h=1", RANK="1", WORLD_SIZE="2")
    assert words == "serve m --port 9 -tp 2 --s --h=1 --host 127.0.0.1"
    assert added["DISCO_STEERINGS"] == str(tmp_path / "mine") and added["VLLM_HOST_IP"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("more", "variables"),
    [
        *(
            (more, {})
            for more in ("--host 192.0.2.1", "--headless", "--nnodes=2", "--distributed_executor_backend ray")
        ),
        ("", {"VLLM_HOST_IP": "192.0.2.1"}),
    ],
)
def test_other_nodes_can_be_reached_when_the_command_is_told_so(serve, more, variables):
    words, added = serve(f"m --steerings mine {more}", VLLM_PLUGINS="theirs", **variables)
    assert more in words and words.count("--host") == 1
    assert not {"VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"} & added.keys() and added["VLLM_PLUGINS"] == "theirs,disco_kernels"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--steerings mine", "name the model first"),
        ("m --steerings yours", "no folder at yours"),
        ("m --steerings mine", "`vllm` extra"),
    ],
)
def test_the_commands_errors(serve, monkeypatch, capsys, words, message):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert main(["serve", *words.split()]) == 1 and message in capsys.readouterr().err


def test_other_commands_refuse_unknown_options(capsys):
    with pytest.raises(SystemExit):
        main(["info", "x", "--port", "9"])
    assert "unrecognized arguments: --port 9" in capsys.readouterr().err


def test_with_no_folder_the_plugin_does_nothing():
    program = """
import importlib.metadata, sys
importlib.metadata.entry_points(group="vllm.general_plugins")["disco_kernels"].load()()
assert not {"torch", "vllm"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"DISCO_STEERINGS": ""}, check=True)


def test_releases_outside_the_extras_range_are_refused():
    (needed,) = (each for each in importlib.metadata.requires("disco-kernels") if each.startswith("vllm"))
    assert f">=0.{OLDEST[1]}" in needed and f"<0.{NEWEST[1] + 1}" in needed
    for version in "0.32.0+cpu", "0.36.1rc1.dev5+gabc":
        check_version(version)
    for version in "0.31.9", "0.37.0", "1.33.0", "0.4.0", "dev":
        with pytest.raises(RuntimeError, match=f"steers vLLM 0.32 to 0.36, and this is {version}"):
            check_version(version)


def test_the_rust_front_end_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "auto")
    model = SimpleNamespace(hf_config=SimpleNamespace(architectures=["LlamaForCausalLM"]), runner_type="generate")
    config = SimpleNamespace(model_config=model, parallel_config=SimpleNamespace(prefill_context_parallel_size=1))
    with pytest.raises(ValueError, match="cannot steer with VLLM_USE_RUST_FRONTEND"):
        folder_for(config, "anywhere")
