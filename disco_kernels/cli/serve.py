"""Start vLLM's server, where each request names its own steerings."""

import argparse
import importlib.metadata
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import NoReturn

from ..serving import FOLDER_VARIABLE, register

_LOOPBACK = "127.0.0.1"
_OTHER_NODES = re.compile(r"(--(nnodes|headless|config|data-parallel-(address|backend))|-n|-dpa|-dpb|(.*=)?ray)(=|$)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --steerings FOLDER [--host HOST] [vLLM's options ...]"
    parser.epilog = "Every other option goes to `vllm serve`, and `vllm serve --help` lists them."
    parser.allow_abbrev = False
    parser.add_argument("--steerings", type=Path, required=True, metavar="FOLDER", help="the files that can be named")
    parser.add_argument("--host", default=_LOOPBACK, help="where to listen (default: %(default)s, this machine only)")


def run(options: argparse.Namespace) -> NoReturn:
    from ..serving.folder import Folder

    if not options.passed_on or options.passed_on[0].startswith("-"):
        raise ValueError("name the model first, as in: disco-kernels serve MODEL --steerings FOLDER")
    Folder(options.steerings)  # so that a bad file is reported in one line, and before vLLM's long start
    if importlib.util.find_spec("vllm") is None:
        raise ImportError("serving needs vLLM: install disco_kernels with its `vllm` extra")
    arguments = ["serve", *options.passed_on, "--host", options.host]
    # In this process's place, so that signals and the exit status are vLLM's own.
    os.execve(
        sys.executable, [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *arguments], _environment(options)
    )


def _environment(options: argparse.Namespace) -> dict[str, str]:
    plugins = importlib.metadata.entry_points(group="vllm.general_plugins", module=register.__module__)
    if not plugins:
        raise ImportError("vLLM would not find the plugin, and would ignore steerings: install disco_kernels with pip")
    defaults, chosen = {"VLLM_NO_USAGE_STATS": "1"}, {FOLDER_VARIABLE: str(options.steerings.expanduser().absolute())}
    may_span_nodes = any(_OTHER_NODES.match(word.replace("_", "-")) for word in options.passed_on)
    if options.host == _LOOPBACK and not may_span_nodes and not os.environ.keys() & {"VLLM_HOST_IP", "RAY_ADDRESS"}:
        defaults["VLLM_HOST_IP"] = _LOOPBACK  # vLLM's processes also talk to each other, with no authentication
        defaults |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"] * (sys.platform == "linux"), "lo")
    if "VLLM_PLUGINS" in os.environ:  # then vLLM loads no others
        chosen["VLLM_PLUGINS"] = ",".join([os.environ["VLLM_PLUGINS"], *plugins.names])
    return defaults | dict(os.environ) | chosen
