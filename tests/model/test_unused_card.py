"""An NVIDIA card that torch cannot use stops a run. A script stands in for nvidia-smi."""

import os
import sys

import pytest
import torch
from helpers import ROOT

import deloop
from common.errors import UserError
from common.model import unused_card
from common.model.hardware import pick_device
from common.run import parse_args

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def nvidia_smi(code):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return nvidia_smi


@pytest.fixture
def machine(nvidia_smi, monkeypatch):
    """A machine with one card, and a torch that was built for `cuda`."""

    def machine(cuda=None, driver="580.82.07", capability="7.5", error=None):
        unknown = """echo 'Field "compute_cap" is not a valid field to query.'; exit 2"""
        nvidia_smi(f"""case $1 in
            *=index,uuid,driver_version,name) echo "0, GPU-b5169cef-2205, {driver}, Some Card";;
            *=compute_cap) {f"echo {capability}" if capability else unknown};;
        esac""")
        monkeypatch.setattr(torch.version, "cuda", cuda)

        def fail(*args, **kwargs):
            raise RuntimeError(error)

        if error:
            monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
            monkeypatch.setattr(torch, "ones", fail)

    return machine


def refusal(device="auto"):
    with pytest.raises(UserError, match="cpu") as caught:
        pick_device(device)
    return str(caught.value)


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("cuda", "driver", "capability", "error", "why", "build"),
    [
        (None, "580.82.07", "7.5", None, "built without CUDA. Run", "cu130"),
        (None, "566.36", "8.9", None, "built without CUDA. Run", "cu126"),  # Windows
        (None, "580.82.07", "7.0", None, "built without CUDA. Run", "cu126"),
        ("13.0", "550.54.15", "8.0", None, "580 or later, and this machine has 550.54.15", "cu126"),
        ("13.0", "570.86.15", "12.0", None, "Update the driver to 580", "cu130"),
        ("13.0", "470.82.01", None, None, "Update the driver to 525", "cu126"),
        ("13.0", "580.82.07", "6.1", NO_KERNEL, "no kernels for compute capability 6.1", "cu126"),
        ("12.6", "580.82.07", "12.0", NO_KERNEL, "no kernels for compute capability 12.0", "cu130"),
    ],
)
def test_the_error_says_why_and_names_a_build_that_suits(
    machine, device, cuda, driver, capability, error, why, build
):
    machine(cuda, driver, capability, error)
    message = refusal(device)
    assert "Some Card" in message and why in message
    assert f"--index-url https://download.pytorch.org/whl/{build}\n" in message


@pytest.mark.parametrize(
    ("card", "why"),
    [
        ({"cuda": "13.0"}, "CUDA does not start"),
        ({"cuda": "13.0", "error": "CUDA error: out of memory"}, "out of memory"),
        ({"capability": "3.7"}, "so old a card"),
    ],
)
def test_no_install_is_advised_where_none_would_help(machine, card, why):
    machine(**card)
    assert why in refusal() and "pip install" not in refusal()


def test_the_command_installs_the_pinned_torch_here_and_keeps_torchvision_in_step(
    machine, monkeypatch
):
    machine()
    monkeypatch.setattr(unused_card, "find_spec", lambda name: name == "torchvision")
    [pin] = [w for w in (ROOT / "requirements.txt").read_text().split() if w.startswith("torch==")]
    assert f"{sys.executable} -m pip install --force-reinstall {pin} torchvision --" in refusal()


def test_a_driver_that_was_updated_under_the_running_system_is_reported(nvidia_smi):
    nvidia_smi("echo Failed to initialize NVML: Driver/library version mismatch; exit 18")
    assert "Restart the machine" in refusal()


@pytest.mark.parametrize("visible", ["", "-1", "1", "NoDevFiles", "GPU-7518", "-1,0"])
def test_a_hidden_card_is_no_error(machine, monkeypatch, visible):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert pick_device("auto") == "cpu"


@pytest.mark.parametrize("visible", ["0", "0,1", "GPU-b516", "MIG-7518"])
def test_a_chosen_card_is_not_hidden(machine, monkeypatch, visible):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert "Some Card" in refusal()


def test_a_machine_without_a_card_uses_its_cpu(nvidia_smi, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert pick_device("auto") == "cpu"
    nvidia_smi("echo No devices were found; exit 6")
    assert pick_device("auto") == "cpu"


def test_device_cpu_goes_on(machine):
    machine()
    assert pick_device("cpu") == "cpu"


def test_a_script_stops_before_any_work(script, machine, tmp_path, capsys):
    machine()
    with pytest.raises(SystemExit):
        script.module.main([*script.flags, "--device", "auto", "--out", str(tmp_path / "run")])
    assert "cannot use this machine's Some Card" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_the_help_is_still_shown(script, machine, capsys):
    machine()
    with pytest.raises(SystemExit, match="0"):
        script.module.main(["--help"])
    assert "--device" in capsys.readouterr().out


def test_mining_logs_needs_no_card(machine):
    machine()
    flags = ["--logs", "runs.jsonl", "--mine-only"]
    assert parse_args(deloop.Args, deloop.PRESETS, flags).device == "cpu"
